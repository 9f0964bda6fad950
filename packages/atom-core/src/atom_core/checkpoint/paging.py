"""Runs an MoE that is larger than the memory, by keeping only some of its experts resident.

Every expert has addresses of its own, so the kernels' tables and recorded steps never change. Evicting an expert gives
the pages at those addresses back. Paging it in loads it again, from the mapped files, with the code that first did.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
import torch
from torch import Tensor, nn

from atom_core import machine
from atom_core.checkpoint.arena import PagedArena
from atom_core.checkpoint.lazy import LazyShard
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_modules
from atom_core.errors import NoRoomError
from atom_core.kernels.matrix import Matrix
from atom_core.machine import format_bytes
from atom_core.runtime.budget import MORE_ROOM, room_for_weights

logger = logging.getLogger(__name__)

_READ_AHEAD = 4
"""How many experts the disk reads while one is unpacked."""
_USAGE_DECAY = 0.98
"""For each step. On Granite, evicting by recent usage misses 11% to 17% less often than evicting by the latest use."""
_USABLE_SHARE = 31 / 32
"""Of the free memory. The rest holds the pages that are being read, and page tables, which eviction does not free."""
_MOST_GROWTH = 8
"""No format takes this many times its stored size once it is unpacked."""


class _PagedExpert:
    """It is the allocator of its own tensors, and hands out the same ones each time that it is filled."""

    def __init__(self, shards: Sequence[LazyShard], materializer: Materializer, arena: PagedArena) -> None:
        self.bytes = 0
        self._shards = shards
        self._materializer = materializer
        self._arena = arena
        self._sources = [view for shard in shards for view in materializer.sources(shard.stored)]
        self._tensors: list[Tensor] = []
        self._num_taken = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._num_taken == len(self._tensors):
            self._tensors.append(self._arena.empty(shape, dtype))
        self._num_taken += 1
        return self._tensors[self._num_taken - 1]

    def prefetch(self) -> None:
        for view in self._sources:
            self._materializer.files.prefetch(view)

    def fill(self) -> list[Matrix]:
        self._num_taken = 0
        materializer = self._materializer.placing_in(self)
        matrices = [materializer.read(*shard) for shard in self._shards]
        self.bytes = materializer.mapped_bytes + sum(map(self._arena.footprint, self._tensors))
        return matrices

    def evict(self) -> None:
        for tensor in self._tensors:
            self._arena.discard(tensor)
        for view in self._sources:
            self._materializer.files.release(view)


class PagedLayer:
    """One layer's experts on this rank, by their ids."""

    def __init__(self, pager: "Pager", experts: dict[int, _PagedExpert]) -> None:
        self.experts = experts
        self.resident: set[int] = set()
        self._usage = np.zeros(max(experts) + 1)
        self._pager = pager

    @property
    def bytes(self) -> int:
        return sum(expert.bytes for expert in self.experts.values())

    def page_in(self, topk_ids: Tensor) -> None:
        """Makes the experts of [tokens, top_k] resident, until the next call for any layer."""
        id_limit = len(self._usage)
        counts = np.bincount(topk_ids.numpy().ravel(), minlength=id_limit)[:id_limit]
        self._usage = _USAGE_DECAY * self._usage + counts / max(1, len(topk_ids))
        needed = self.experts.keys() & np.flatnonzero(counts).tolist()
        if not needed <= self.resident:
            self._pager.fill(self, needed)

    def evict_one(self, spared: Set[int]) -> int:
        """The least used of late. Returns its bytes."""
        expert_id = min(self.resident - spared, key=self._usage.__getitem__)
        self.resident.remove(expert_id)
        self.experts[expert_id].evict()
        return self.experts[expert_id].bytes


class PagedModule(ShardedModule):
    """A layer's routed experts, of which a step needs only some."""

    def expert_shards(self) -> dict[int, list[LazyShard]]:
        """The matrices of each of this rank's experts, by its id."""
        raise NotImplementedError

    def keep(self, experts: Iterable[list[Matrix]], weight_bytes: int, pages: PagedLayer | None) -> None:
        """These replace the whole weights. With `pages`, an op may read only the experts that it has just paged in."""
        raise NotImplementedError

    def shard(self, materializer: Materializer) -> None:
        bytes_before = materializer.bytes
        with materializer.not_retaining():
            experts = [[materializer.read(*shard) for shard in shards] for shards in self.expert_shards().values()]
        self.keep(experts, materializer.bytes - bytes_before, pages=None)


class Pager:
    """Keeps a model's resident experts within the bytes of `room` that its cache leaves them."""

    def __init__(self, materializer: Materializer, room: int) -> None:
        self.room = room
        self.resident_bytes = 0
        self._cache_bytes = 0
        self._largest_layer = 0
        self._materializer = materializer
        self._arena = PagedArena()
        self._layers: list[PagedLayer] = []

    @property
    def bytes(self) -> int:
        """Of all the experts."""
        return sum(layer.bytes for layer in self._layers)

    @property
    def spare_bytes(self) -> int:
        """The most that a cache can have. A prompt may need all of a layer's experts at once."""
        return self.room - self._largest_layer

    def add(self, module: PagedModule) -> None:
        """Loads each expert once, so that the kernels can check it and a bad one is refused at the start.

        None stays resident, since a drafter and the cache have yet to be sized from the memory that is available.
        """
        experts = {
            expert_id: _PagedExpert(shards, self._materializer, self._arena)
            for expert_id, shards in module.expert_shards().items()
        }
        layer = PagedLayer(self, experts)
        matrices = [expert.fill() for expert in experts.values()]
        module.keep(matrices, layer.bytes, layer)
        for expert in experts.values():
            expert.evict()
        self._materializer.tidy()
        self._layers.append(layer)
        self._largest_layer = max(self._largest_layer, layer.bytes)

    def limit(self, free_bytes: int) -> None:
        """Lowers the room, if less memory is free by now than before."""
        self.room = min(self.room, int(_USABLE_SHARE * free_bytes))

    def leave_for_cache(self, size: int) -> None:
        """From now on the experts leave this many bytes of the room free."""
        if size > self.spare_bytes:
            raise NoRoomError(
                f"A cache of {format_bytes(size)} does not fit: one layer's experts leave it "
                f"{format_bytes(max(0, self.spare_bytes))}. Ask for fewer tokens, or give the process more memory."
            )
        self._cache_bytes = size
        self._make_room(0, spared={})

    def fill(self, layer: PagedLayer, needed: Set[int]) -> None:
        """Pages in those of these experts that are missing, in the order of the file."""
        missing = sorted(needed - layer.resident)
        experts = [layer.experts[expert_id] for expert_id in missing]
        for expert in experts[:_READ_AHEAD]:
            expert.prefetch()
        self._make_room(sum(expert.bytes for expert in experts), {layer: needed & layer.resident})
        for index, (expert_id, expert) in enumerate(zip(missing, experts, strict=True)):
            if index + _READ_AHEAD < len(experts):
                experts[index + _READ_AHEAD].prefetch()
            expert.fill()
            layer.resident.add(expert_id)
            self.resident_bytes += expert.bytes

    def _make_room(self, size: int, spared: Mapping[PagedLayer, Set[int]]) -> None:
        """The layer that holds the most gives up an expert.

        A prompt goes through nearly all the experts, so one queue for all layers would evict each before its next use.
        """
        while self.resident_bytes + size > self.room - self._cache_bytes:
            evictable = (layer for layer in self._layers if len(layer.resident) > len(spared.get(layer, ())))
            fullest = max(evictable, key=lambda layer: len(layer.resident))
            self.resident_bytes -= fullest.evict_one(spared.get(fullest, set()))


def shard_within(model: nn.Module, materializer: Materializer, stored_bytes: int) -> Pager | None:
    """Shards every module. If the weights exceed the materializer's room, the experts are paged."""
    room = materializer.room
    modules = list(model.modules())
    if room is None or stored_bytes * _MOST_GROWTH < room:
        shard_modules(modules, materializer)
        return None

    layers = [module for module in modules if isinstance(module, PagedModule)]
    shard_modules([module for module in modules if not isinstance(module, PagedModule)], materializer)
    sizes = [_estimated_bytes(layer, materializer) for layer in layers]
    left = room - materializer.bytes
    left_if_paged = int(_USABLE_SHARE * left)
    fits = sum(sizes) <= left
    if fits:
        materializer.room = None  # it also counts passing copies, and might refuse the very last expert
    if fits or not layers or max(sizes) > left_if_paged:
        # Where paging cannot help, weights that stay mapped still run, and the materializer refuses to copy others.
        shard_modules(layers, materializer)
        return None

    pager = Pager(materializer, left_if_paged)
    for layer in layers:
        pager.add(layer)
    # Loading takes memory besides the weights, some kilobytes for each matrix.
    pager.limit(room_for_weights(machine.usable_memory()) - materializer.mapped_bytes)
    if pager.spare_bytes < 0:
        raise NoRoomError(f"No memory is left for one layer's experts beside the other weights. {MORE_ROOM}")
    logger.warning(
        "ATOM is paging the experts, because the weights take %s and the memory has room for %s. "
        "The experts in use stay resident, in at most %s, and the others are read from the checkpoint "
        "when a token needs them. That is slower, and gives the same answers.",
        *map(format_bytes, (materializer.bytes + pager.bytes, room, pager.room)),
    )
    return pager


def _estimated_bytes(module: PagedModule, materializer: Materializer) -> int:
    """From its first expert. The size depends on the format, the dtype, the build and ATOM_QUANTIZE."""
    shards = list(module.expert_shards().values())
    sample = materializer.placing_in(PagedArena())
    for shard in shards[0]:
        sample.read(*shard)
    return sample.bytes * len(shards)
