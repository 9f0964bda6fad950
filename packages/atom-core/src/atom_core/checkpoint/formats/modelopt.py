"""NVIDIA's ModelOpt: FP8, MXFP8 or NVFP4 in `weight`, with `weight_scale`, and for NVFP4 also `weight_scale_2`."""

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.config_keys import CACHE_KEYS, COMMON_KEYS, KnownKeys
from atom_core.checkpoint.formats.weight_format import (
    FP8_BY_CHANNEL,
    FP8_BY_TENSOR,
    MXFP8,
    NVFP4,
    Scheme,
    WeightFormat,
    unsupported,
)
from atom_core.kernels.encodings import Encoding

SCHEME_KEYS = "quant_algo quantized_layers config_groups group_size exclude_modules ignore "
KEYS = KnownKeys(COMMON_KEYS + CACHE_KEYS + SCHEME_KEYS + "quantization quant_library")
_SCHEMES = {
    "FP8": FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_CHANNEL,
    "FP8_PB_WO": Scheme(Encoding.FP8, 128, 128),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


def read_config(section: Config) -> WeightFormat:
    """The schemes of all its layers."""
    if not section.has("quant_algo"):  # only its cache is quantized
        return WeightFormat()
    layers = [section]
    if section.text("quant_algo") == "MIXED_PRECISION":
        by_name = section.section("quantized_layers")
        layers = [by_name.section(name) for name in by_name.values]
        for layer in layers:
            KEYS.check(layer)
    algorithms = sorted({layer.text("quant_algo") for layer in layers})
    for algorithm in algorithms:
        if algorithm not in _SCHEMES:
            raise unsupported(f"modelopt {algorithm}")
    return WeightFormat([_SCHEMES[algorithm] for algorithm in algorithms], name="modelopt")
