"""AITER's all-reduce, on the groups that it takes."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore

from atom_core.parallel.groups import Groups

logger = logging.getLogger(__name__)

_LARGEST_MESSAGE = 64 << 20
"""AITER declines larger ones whatever it is told, and takes three times this on each GPU."""
_MOST_FUSED_TOKENS = 80
_LARGEST_FUSED = 128 << 10
_communicators: list[Any] = []


def with_aiter(groups: Groups, device: torch.device) -> Groups:
    """Every TP rank must call this."""
    if groups.tp.size not in (2, 4, 6, 8) or not groups.tp.has_peer_access:
        return groups
    if not _meets_over_tcp():
        logger.info("ATOM is using the host's all-reduce, since AITER's needs ranks that meet over TCP.")
        return groups
    module = importlib.import_module("aiter.dist.device_communicators.custom_all_reduce")
    communicator = module.CustomAllreduce(groups.tp.host_handle, device, max_size=_LARGEST_MESSAGE)
    if communicator.disabled:
        logger.info("ATOM is using the host's all-reduce, since AITER's does not take these ranks.")
        return groups
    _communicators.append(communicator)
    tp = replace(groups.tp, faster_sum=communicator.custom_all_reduce)
    return replace(groups, tp=tp if tp.size == 6 else tp.with_fused_norm(partial(_sum_and_norm, communicator)))


def _sum_and_norm(communicator: Any, out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> bool:
    """Only its one-stage kernel, since the other is no faster than two launches."""
    if len(x) > _MOST_FUSED_TOKENS or x.nbytes > _LARGEST_FUSED or not communicator.should_custom_ar(x):
        return False
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    communicator.fused_ar_rms(
        x, residual, res_out=residual, out=out, w=weight, eps=epsilon, registered=is_captured, use_1stage=True
    )
    return True


def _meets_over_tcp() -> bool:
    store = distributed.distributed_c10d._get_default_store()
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return isinstance(store, TCPStore)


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
