"""The steps of a worker's start that do not depend on its host."""

import logging
import math

import torch

from atom_core import machine
from atom_core.layers.language_model import LanguageModel
from atom_core.runtime.budget import GIB, cache_budget
from atom_core.settings import Settings
from atom_core.speculation.records import Options
from atom_core.speculation.speculator import Speculator


def claim_threads() -> None:
    """Hosts leave torch one thread, because beside a GPU the CPU has nothing to do, or more than a cgroup allows."""
    torch.set_num_threads(Settings.from_environment().threads or machine.usable_cores())


def bytes_per_token(model: LanguageModel) -> int:
    """Over all the model's paged caches, on this rank."""
    return sum(spec.bytes_per_token for spec in model.cache_specs.values())


def cache_bytes(
    model: LanguageModel,
    *,
    longest: int,
    requests: int,
    page_size: int,
    exact: int | None,
    fraction: float | None,
    speculator: Speculator | None = None,
) -> int:
    """The size of the host's cache for up to `requests` of `longest` tokens. See `cache_budget`.

    A drafter's own caches come on top of an `exact` size, and out of any other.
    """
    # One page more than its length, and the pool's own null page: a request must fit however it is aligned.
    one_request = (longest + 2 * page_size) * bytes_per_token(model)
    # State takes a second slot while it moves, and a third where a prefix hit can find it.
    one_request += 3 * sum(spec.row_bytes for spec in model.cache_specs.values() if spec.kind == "state")
    with_drafts = 1 + speculator.cache_overhead if speculator else 1
    size = cache_budget(
        machine.usable_memory(),
        weights=model.mapped_weight_bytes + (speculator.draft_weight_bytes if speculator else 0),
        private=machine.private_memory(),
        one_request=math.ceil(one_request * with_drafts),
        all_requests=math.ceil(one_request * requests * with_drafts),
        exact=exact and math.ceil(exact * with_drafts),
        fraction=fraction,
    )
    return exact or int(size / with_drafts)


def announce_model(logger: logging.Logger, name: str, model: LanguageModel) -> None:
    """Logs what is served, and on which kernels."""
    logger.info("ATOM is serving %s as %s.%s", name, type(model).__module__, type(model).__name__)
    if model.is_general:
        logger.info("ATOM takes the general path: transformers' code runs this model, on ATOM's kernels and cache.")
    logger.info("ATOM kernels: %s, in %s", model.context.kernels.describe(), model.context.dtype)
    if quantize := Settings.from_environment().quantize:
        logger.info("ATOM quantized the weights to %s, and they now take %.2f GiB", quantize, model.weight_bytes / GIB)


def announce_speculation(logger: logging.Logger, options: Options) -> None:
    """Logs where drafts come from. A host's own log may name another method."""
    source = f" from {options.model}" if options.model else ""
    logger.info("ATOM speculates by %s%s, with up to %d drafts", options.method, source, options.max_drafts)


def announce_cache(logger: logging.Logger, size: int, pages: int, page_size: int) -> None:
    """Logs the cache's size."""
    logger.info("ATOM cache: %.2f GiB, in %d pages of %d tokens", size / GIB, pages, page_size)
