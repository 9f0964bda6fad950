"""The caches of a head or a draft model.

They are ATOM's own, and have the pages of one of the target's caches. So a host allocates, shares and frees them
without knowing it, whatever their shape.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from atom_core.errors import UnsupportedError
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, PagedBatch
from atom_core.speculation.records import Requests


class DraftCaches:
    """The caches `specs` of `owner`, which is a draft model or the target itself."""

    def __init__(self, target: LanguageModel, owner: LanguageModel, specs: Mapping[str, CacheSpec]) -> None:
        self._owner = owner
        self.followed = _cache_to_follow(target.cache_specs, max(map(_reach, specs.values())))
        self.window = target.cache_specs[self.followed].window
        self.plans: dict[str, CachePlan] = {}
        self.num_pages = 0
        self.page_size = 0
        self._specs = dict(specs)
        self._bytes: list[NDArray[Any]] = []
        for name, spec in specs.items():
            if _reach(spec) > (self.window or math.inf):  # the host frees the pages behind it
                self._specs[name] = owner.narrow_window(name, self.window)

        # A host may keep all its caches in one pool, where a page holds as few layers as the rarest kind has.
        layers_in_page = min(Counter(target.cache_specs.values()).values())
        host_bytes = layers_in_page * target.cache_specs[self.followed].bytes_per_token
        self.overhead = sum(spec.bytes_per_token for spec in specs.values()) / host_bytes
        """At most this many bytes for each of the host's."""

    def allocate(self, num_pages: int, page_size: int) -> None:
        device = self._owner.context.device
        self.num_pages = num_pages
        self.page_size = page_size
        self._bytes = []
        for name, spec in self._specs.items():
            shape = (num_pages, spec.num_kv_heads, page_size)
            tensors = [torch.empty(*shape, width, dtype=spec.dtype, device=device) for width in spec.widths]
            self._owner.bind_cache(name, *(tensor.transpose(1, 2) for tensor in tensors))
            self._bytes += [tensor.view(torch.uint8).numpy() for tensor in tensors if tensor.is_cpu]
        self.plans = self._owner.new_plans(list(self._specs), page_size)

    def clear(self, pages: Sequence[int] | NDArray[Any], positions: range) -> None:
        """On a CPU, zeroes these positions of a request. They might hold NaN, or what another request has left."""
        for position in positions:
            page, offset = divmod(position, self.page_size)
            for cache in self._bytes:
                cache[pages[page], :, offset] = 0

    def plan(self, batch: PagedBatch) -> None:
        for plan in set(self.plans.values()):
            plan.update(batch)

    def plan_one_token_each(self, requests: Requests, positions: Tensor) -> Tensor:
        """Returns the slots. A request that has no page for its position writes nothing, and gets a worthless draft."""
        kept_positions = torch.minimum(positions, requests.capacities - 1).long()
        pages = requests.page_table.gather(1, kept_positions[:, None] // self.page_size)[:, 0].long()
        slots = (pages * self.page_size + kept_positions % self.page_size).where(positions == kept_positions, -1)
        query_starts = torch.arange(len(slots) + 1, device=slots.device)
        self.plan(PagedBatch(query_starts, kept_positions + 1, requests.page_table, slots))
        return slots


def _reach(spec: CacheSpec) -> float:
    return spec.window or math.inf


def _cache_to_follow(specs: Mapping[str, CacheSpec], reach: float) -> str:
    """That with the shortest window that is long enough, or else with the longest."""
    reaches = {name: _reach(spec) for name, spec in specs.items() if spec.kind != "state"}
    if not reaches:
        raise UnsupportedError("ATOM cannot draft with a model for one that has no attention. Use n-grams instead.")
    long_enough = {name: own for name, own in reaches.items() if own >= min(reach, max(reaches.values()))}
    return min(long_enough, key=long_enough.__getitem__)
