"""Launch settings for each kind of device. The first tiles compile with no spills, and the tuner tries the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple


class TileKind(IntEnum):
    """The kinds of launch that have settings of their own."""

    MATMUL_FEW_TOKENS = auto()
    MATMUL = auto()
    MOE_FEW_TOKENS = auto()
    MOE = auto()
    DECODE = auto()
    PREFILL = auto()
    WIDE_HEADS = auto()
    """Attention whose heads have 129 to 256 channels."""
    LATENT = auto()
    """Attention whose heads are wider still, as MLA's latents are."""
    INDEXER = auto()
    DELTA_CHUNK = auto()


class Tile(NamedTuple):
    """What one program works on at a time. A size that a kernel has no use for is 0."""

    block_m: int
    """Tokens, or for attention tokens times heads."""
    block_n: int
    """Output features, keys, or the channels of a value."""
    block_k: int
    """Input features in one turn of a matmul's loop."""
    num_warps: int
    num_stages: int
    most_splits: int = 1
    """A matmul with too few tiles to fill the device may cut its inputs into this many parts (split-K)."""


@dataclass(frozen=True)
class Target:
    """A kind of GPU."""

    name: str
    num_sms: int
    """Multiprocessors, or AMD's compute units."""
    shared_bytes: int
    tiles: Mapping[TileKind, Tile]
    other_tiles: Sequence[Mapping[TileKind, Tile]] = ()
    """Each replaces some of `tiles`. For attention it keeps their `block_m`, by which plans cut a step."""
    has_fp8: bool = False
    """Whether it converts and multiplies the E4M3 that checkpoints store. gfx942 has another kind."""


_NVIDIA = {
    TileKind.MATMUL_FEW_TOKENS: Tile(block_m=16, block_n=32, block_k=256, num_warps=4, num_stages=3),
    TileKind.MATMUL: Tile(block_m=64, block_n=128, block_k=64, num_warps=8, num_stages=3),
    TileKind.MOE_FEW_TOKENS: Tile(block_m=16, block_n=32, block_k=128, num_warps=4, num_stages=3),
    TileKind.MOE: Tile(block_m=64, block_n=64, block_k=64, num_warps=8, num_stages=3),
    TileKind.DECODE: Tile(block_m=16, block_n=64, block_k=0, num_warps=4, num_stages=2),
    TileKind.PREFILL: Tile(block_m=64, block_n=32, block_k=0, num_warps=4, num_stages=3),
    TileKind.WIDE_HEADS: Tile(block_m=64, block_n=32, block_k=0, num_warps=8, num_stages=2),
    TileKind.LATENT: Tile(block_m=16, block_n=32, block_k=0, num_warps=8, num_stages=2),
    TileKind.INDEXER: Tile(block_m=0, block_n=64, block_k=0, num_warps=4, num_stages=2),
    TileKind.DELTA_CHUNK: Tile(block_m=16, block_n=32, block_k=0, num_warps=8, num_stages=1),
}
# A wave has 64 lanes, and gfx942 has a quarter of the shared memory.
_AMD = _NVIDIA | {
    TileKind.MATMUL_FEW_TOKENS: Tile(block_m=16, block_n=32, block_k=256, num_warps=4, num_stages=2),
    TileKind.MATMUL: Tile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=2),
    TileKind.MOE_FEW_TOKENS: Tile(block_m=16, block_n=32, block_k=128, num_warps=4, num_stages=2),
    TileKind.MOE: Tile(block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=2),
    TileKind.PREFILL: Tile(block_m=64, block_n=64, block_k=0, num_warps=4, num_stages=2),
    TileKind.WIDE_HEADS: Tile(block_m=64, block_n=32, block_k=0, num_warps=4, num_stages=1),
    TileKind.LATENT: Tile(block_m=16, block_n=32, block_k=0, num_warps=4, num_stages=1),
    TileKind.DELTA_CHUNK: Tile(block_m=16, block_n=32, block_k=0, num_warps=4, num_stages=1),
}
_LARGER = {
    TileKind.MATMUL_FEW_TOKENS: Tile(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=4, most_splits=8),
    TileKind.MATMUL: Tile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    TileKind.MOE_FEW_TOKENS: Tile(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=4),
    TileKind.MOE: Tile(block_m=128, block_n=64, block_k=64, num_warps=8, num_stages=3),
    TileKind.DECODE: Tile(block_m=16, block_n=128, block_k=0, num_warps=4, num_stages=2),
    TileKind.PREFILL: Tile(block_m=64, block_n=128, block_k=0, num_warps=4, num_stages=2),
    TileKind.LATENT: Tile(block_m=16, block_n=64, block_k=0, num_warps=8, num_stages=2),
}
_SMALLER = {
    TileKind.MATMUL_FEW_TOKENS: Tile(block_m=16, block_n=16, block_k=256, num_warps=2, num_stages=4),
    TileKind.MATMUL: Tile(block_m=64, block_n=64, block_k=64, num_warps=4, num_stages=4),
    TileKind.MOE_FEW_TOKENS: Tile(block_m=16, block_n=16, block_k=128, num_warps=2, num_stages=4),
    TileKind.MOE: Tile(block_m=32, block_n=64, block_k=64, num_warps=4, num_stages=4),
    TileKind.DECODE: Tile(block_m=16, block_n=32, block_k=0, num_warps=2, num_stages=3),
    TileKind.PREFILL: Tile(block_m=64, block_n=32, block_k=0, num_warps=4, num_stages=3),
    TileKind.LATENT: Tile(block_m=16, block_n=16, block_k=0, num_warps=4, num_stages=3),
}
_NVIDIA_OTHERS = (_LARGER, _SMALLER | {TileKind.PREFILL: _AMD[TileKind.PREFILL]})
_AMD_OTHERS = tuple(
    {kind: tile._replace(num_stages=_AMD[kind].num_stages) for kind, tile in tiles.items()}
    for tiles in (_LARGER, _SMALLER)
)
# 128 keys at a time would not fit.
_GFX942_OTHERS = ({**_AMD_OTHERS[0], TileKind.PREFILL: _AMD[TileKind.PREFILL]._replace(num_stages=1)}, _AMD_OTHERS[1])
# These two would spill registers otherwise.
_AMPERE = _NVIDIA | {
    TileKind.PREFILL: _NVIDIA[TileKind.PREFILL]._replace(num_warps=8),
    TileKind.DELTA_CHUNK: _NVIDIA[TileKind.DELTA_CHUNK]._replace(block_n=16),
}
_BLACKWELL = _NVIDIA | {TileKind.LATENT: _NVIDIA[TileKind.LATENT]._replace(block_n=16)}
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", num_sms=108, shared_bytes=163 << 10, tiles=_AMPERE, other_tiles=_NVIDIA_OTHERS),
        Target("sm_90", num_sms=132, shared_bytes=227 << 10, tiles=_NVIDIA, other_tiles=_NVIDIA_OTHERS, has_fp8=True),
        Target(
            "sm_100", num_sms=148, shared_bytes=227 << 10, tiles=_BLACKWELL, other_tiles=_NVIDIA_OTHERS, has_fp8=True
        ),
        Target("gfx942", num_sms=304, shared_bytes=64 << 10, tiles=_AMD, other_tiles=_GFX942_OTHERS),
        Target("gfx950", num_sms=256, shared_bytes=160 << 10, tiles=_AMD, other_tiles=_AMD_OTHERS, has_fp8=True),
        Target("interpreter", num_sms=3, shared_bytes=0, tiles=_NVIDIA, other_tiles=_NVIDIA_OTHERS),
    )
}
