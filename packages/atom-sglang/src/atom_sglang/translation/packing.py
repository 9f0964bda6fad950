"""Caches that SGLang's pools have no shape for. It is told of one wide layer for each pool, which they then share."""

import math
from collections.abc import Mapping

from torch import Tensor

from atom_core.runtime.cache import CacheSpec

Specs = Mapping[str, CacheSpec]


def is_needed(specs: Specs) -> bool:
    """Whether some row covers several tokens."""
    return any(spec.tokens_per_row > 1 for spec in specs.values())


def page_unit(specs: Specs) -> int:
    """A page must have a multiple of this many tokens."""
    return math.lcm(*(spec.tokens_per_row for spec in specs.values()))


def layers(specs: Specs) -> list[Specs]:
    """The caches with no window, and then any with one."""
    by_pool = ({name: spec for name, spec in specs.items() if bool(spec.window) == slides} for slides in (False, True))
    return list(filter(None, by_pool))


def as_one_layer(specs: Specs) -> CacheSpec:
    """Its keys hold everything. SGLang has no layer without values, so those are one unused number."""
    (dtype,) = {spec.dtype for spec in specs.values()}
    width = sum(spec.bytes_per_token for spec in specs.values())
    window = max(spec.window or 0 for spec in specs.values())
    return CacheSpec("kv", 1, (-(-width // dtype.itemsize), 1), dtype, window or None)


def carve(memory: Tensor, specs: Specs, page_size: int) -> dict[str, list[Tensor]]:
    """Each cache's tensors, from the keys [slots, 1, width] of `as_one_layer`."""
    num_pages = len(memory) // page_size
    rest = memory.view(-1)
    caches: dict[str, list[Tensor]] = {}
    for name, spec in specs.items():
        for width in spec.widths:
            shape = (num_pages, page_size // spec.tokens_per_row, spec.num_kv_heads, width)
            own, rest = rest.tensor_split([math.prod(shape)])
            caches.setdefault(name, []).append(own.view(shape))
    return caches
