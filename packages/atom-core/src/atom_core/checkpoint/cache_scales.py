"""The scales that a checkpoint was calibrated with for an 8-bit cache."""

import math

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.errors import cannot_load
from atom_core.kernels.interface import FLOAT_DTYPES

# As compressed-tensors, ModelOpt, Quark, vLLM and AutoFP8 name them.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "attn.{0}_scale", "kv_scale")


def claim_cache_scale(claims: Claims, attention: str, part: str) -> str | None:
    """The name of the scale for `part`, "k" or "v", of the attention at this path, if it has one."""
    names = (f"{attention}.{name.format(part)}" for name in _NAMES)
    name = next((name for name in names if name in claims.stored), None)
    if name:
        claims.take(name, FLOAT_DTYPES, claims.stored[name].shape)
    return name


def read_cache_scale(fetch: Fetch, name: str | None) -> float:
    """1 without a name. Of a scale for each head, the largest serves them all."""
    if name is None:
        return 1.0
    scale = float(fetch(name).max())
    if not 0 < scale < math.inf:
        raise cannot_load(f"{name} is {scale}, which cannot scale a cache", "Leave out --kv-cache-dtype.")
    return scale
