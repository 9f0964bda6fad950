"""Bounds the memory that a VAE decodes in."""

import functools
from typing import Any

from torch import Tensor

from atom_omni.log import logger

# Tiles are blended, which changes the picture a little, so what fits in about 3 GB is decoded whole.
MAX_WHOLE_PIXELS = 2 << 20
_USUAL_COMPRESSION = 8


def decode_in_tiles_when_large(vae: Any) -> None:
    """Images of a batch are decoded one by one. A VAE that the user has set to tile stays so."""
    if getattr(vae, "use_tiling", True) or not hasattr(vae, "enable_tiling"):
        return
    decode = vae.decode
    compression = getattr(vae, "spatial_compression_ratio", _USUAL_COMPRESSION)

    @functools.wraps(decode)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        latents = next((one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and one.ndim >= 4), None)
        if latents is None or latents.shape[-2:].numel() * compression**2 <= MAX_WHOLE_PIXELS:
            return decode(*args, **kwargs)
        logger.info("ATOM decodes this image in tiles, since it has over %d pixels.", MAX_WHOLE_PIXELS)
        vae.use_tiling = True
        try:
            return decode(*args, **kwargs)
        finally:
            vae.use_tiling = False

    vae.decode = bounded
    if hasattr(vae, "use_slicing"):
        vae.use_slicing = True
