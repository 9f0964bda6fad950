"""The steps of a worker's start that do not depend on its host."""

import logging
import math

import torch

from atom_core import machine
from atom_core.checkpoint.plan import StoredBytes
from atom_core.errors import NoRoomError
from atom_core.hosting.refusals import naming_default_head
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.budget import GIB, MIB, cache_budget, paged_cache_budget, room_for_weights
from atom_core.settings import Settings
from atom_core.speculation.speculator import Speculator

_MOST_SHRINKING = 8  # from float32 to 4 bits


def claim_threads() -> None:
    """Hosts leave torch one thread, because beside a GPU the CPU has nothing to do, or more than a cgroup allows."""
    torch.set_num_threads(Settings.from_environment().threads or machine.usable_cores())


def bytes_per_token(model: LanguageModel) -> int:
    """Over all the model's paged caches, on this rank."""
    return sum(spec.bytes_per_token for spec in model.cache_specs.values())


def _request_bytes(model: LanguageModel, length: int, page_size: int) -> int:
    """A cache of this size holds one request, in any host."""
    # One page more than its length, and the pool's own null page: a request must fit however it is aligned.
    paged = (length + 2 * page_size) * bytes_per_token(model)
    paged += sum((spec.length + page_size) * spec.row_bytes for spec in model.cache_specs.values() if spec.length)
    # State takes a second slot while it moves, and a third where a prefix hit can find it.
    return paged + 3 * sum(spec.row_bytes for spec in model.cache_specs.values() if spec.kind == "state")


def check_cache(
    model: LanguageModel,
    *,
    stored_bytes: StoredBytes,
    longest: int,
    page_size: int,
    exact: int | None,
    fraction: float | None,
    length_flag: str,
    stages: int = 1,
    ranks_here: int = 1,
) -> None:
    """Raises if the cache cannot hold one request of `longest` tokens. It needs only a planned model.

    `stored_bytes` is what `Source.check` returns. `model` is one TP rank, with the layers of all `stages`.
    Each estimate errs toward passing, since `cache_bytes` and the host check again once the weights are loaded.
    """
    specs = model.cache_specs.values()
    needed = sum(min(longest, spec.window or longest) * spec.bytes_per_token for spec in specs) // stages
    if not needed:
        return
    divisor = model.context.groups.ep.size * stages
    if Settings.from_environment().quantize:
        divisor *= _MOST_SHRINKING
    shared = machine.usable_memory()
    memory = machine.Memory(shared.total // ranks_here, shared.available // ranks_here)
    weights = stored_bytes.total // divisor
    if weights > room_for_weights(memory):
        weights -= stored_bytes.experts // divisor  # they will be paged
    size = cache_budget(
        memory,
        weights=weights,
        private=0,
        one_request=needed,
        all_requests=needed,
        exact=exact,
        fraction=fraction,
    )
    if size >= needed:
        return
    # Unless the size is given, it shrinks by what the worker takes for itself.
    usable = size if exact else size - min(size // 2, GIB)
    fitting = (usable * stages - _request_bytes(model, 0, page_size)) // bytes_per_token(model)
    larger = "give the cache more memory" if exact or fraction else "give the process more memory"
    remedy = f"Start with {length_flag} {fitting}, or {larger}." if fitting > 0 else f"{larger.capitalize()}."
    raise NoRoomError(
        f"ATOM needs at least {needed / MIB:.1f} MiB of cache for one request of {longest} tokens, "
        f"and has {size / MIB:.1f} MiB. {remedy}"
    )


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

    A drafter's own caches come on top of an `exact` size, and out of any other. Paged experts get what is left.
    """
    request = _request_bytes(model, longest, page_size)
    with_drafts = 1 + speculator.cache_overhead if speculator else 1
    one_request = math.ceil(request * with_drafts)
    all_requests = math.ceil(request * requests * with_drafts)
    asked = exact and math.ceil(exact * with_drafts)
    memory = machine.usable_memory()
    weights = model.mapped_weight_bytes + (speculator.draft_weight_bytes if speculator else 0)
    private = machine.private_memory()
    with naming_default_head(speculator is not None and speculator.in_bursts):
        if pager := model.pager:
            pager.limit(room_for_weights(memory) - weights)
            if fraction is not None:
                pager.limit(int(fraction * memory.total) - weights - private)
            size = paged_cache_budget(
                pager.spare_bytes, one_request=one_request, all_requests=all_requests, exact=asked
            )
            pager.leave_for_cache(size)
        else:
            size = cache_budget(
                memory,
                weights=weights,
                private=private,
                one_request=one_request,
                all_requests=all_requests,
                exact=asked,
                fraction=fraction,
            )
    return exact or leave_room_for_drafts(size, speculator)


def leave_room_for_drafts(size: int, speculator: Speculator | None) -> int:
    """The part of a cache's `size` that is left beside a drafter's own caches."""
    return int(size / (1 + speculator.cache_overhead)) if speculator else size


def announce_cache(logger: logging.Logger, size: int, pages: int, page_size: int) -> None:
    """Logs the cache's size."""
    logger.info("ATOM cache: %.2f GiB, in %d pages of %d tokens", size / GIB, pages, page_size)
