"""AITER's all-reduce, on the groups that it takes."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from atom_core.parallel.groups import Groups

logger = logging.getLogger(__name__)

_communicators: list[Any] = []


def with_aiter(groups: Groups, device: torch.device) -> Groups:
    """Every TP rank must call this."""
    if groups.tp.size not in (2, 4, 6, 8) or groups.tp.host_handle is None:
        return groups
    module = importlib.import_module("aiter.dist.device_communicators.custom_all_reduce")
    communicator = module.CustomAllreduce(groups.tp.host_handle, device)
    if communicator.disabled:
        logger.info("ATOM is using the host's all-reduce, since AITER's does not take these ranks.")
        return groups
    _communicators.append(communicator)
    return replace(groups, tp=replace(groups.tp, faster_sum=communicator.custom_all_reduce))


@contextlib.contextmanager
def capturing(host_capture: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Wraps a host's context for capturing graphs. On leaving, AITER registers the addresses that they use."""
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(host_capture(*args, **kwargs))
        entering = list(_communicators)
        _communicators.clear()  # the host opens one such context for each group
        stack.callback(_communicators.extend, entering)
        for communicator in entering:
            stack.enter_context(communicator.capture())
        yield context
