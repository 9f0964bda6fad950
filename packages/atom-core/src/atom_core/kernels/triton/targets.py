"""Launch settings for each kind of device. They compile with no spills, and have never been tuned on hardware."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    """Tokens, or for attention tokens times heads."""
    columns: int
    """Outputs, or keys."""
    depth: int
    """Inputs in one turn of a product's loop."""
    warps: int
    stages: int


@dataclass(frozen=True)
class Target:
    name: str
    units: int
    """Multiprocessors, or compute units."""
    shared_bytes: int
    tiles: Mapping[str, Tile]


_NVIDIA = {
    "product of few": Tile(16, 32, 256, 4, 3),
    "product": Tile(64, 128, 64, 8, 3),
    "experts of few": Tile(16, 32, 128, 4, 3),
    "experts": Tile(64, 64, 64, 8, 3),
    "decode": Tile(16, 64, 0, 4, 2),
    "prefill": Tile(64, 64, 0, 4, 2),
    "wide prefill": Tile(64, 32, 0, 8, 2),
    "latent": Tile(16, 32, 0, 8, 2),
    "indexer": Tile(0, 64, 0, 4, 2),
}
# A wave has 64 lanes, and gfx942 has a quarter of the shared memory.
_AMD = _NVIDIA | {
    "product of few": Tile(16, 32, 256, 4, 2),
    "product": Tile(64, 128, 64, 4, 2),
    "experts of few": Tile(16, 32, 128, 4, 2),
    "experts": Tile(64, 64, 64, 4, 2),
    "wide prefill": Tile(64, 32, 0, 4, 1),
    "latent": Tile(16, 32, 0, 4, 1),
}
TARGETS = {
    target.name: target
    for target in (
        Target("sm_90", 132, 227 << 10, _NVIDIA),
        Target("gfx942", 304, 64 << 10, _AMD),
        Target("gfx950", 256, 160 << 10, _AMD),
        Target("interpreter", 3, 0, _NVIDIA),
    )
}
