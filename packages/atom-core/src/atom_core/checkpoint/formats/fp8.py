"""`fp8`, `fbgemm_fp8` and `mxfp8`: E4M3 in `weight`, with its scales in `weight_scale` or `weight_scale_inv`."""

import torch

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats import modelopt
from atom_core.checkpoint.formats.config_keys import CACHE_KEYS, COMMON_KEYS, KnownKeys, read_block_size
from atom_core.checkpoint.formats.ignore_lists import transformers_ignore_list
from atom_core.checkpoint.formats.weight_format import (
    FP8_BY_CHANNEL,
    FP8_BY_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Scheme,
    WeightFormat,
    unsupported,
)
from atom_core.kernels.encodings import Encoding

KEYS = KnownKeys(
    COMMON_KEYS
    + CACHE_KEYS
    + modelopt.SCHEME_KEYS
    + """fmt weight_block_size activation_scheme modules_to_convert packed_modules_mapping export
    weight_per_tensor act_per_tensor is_checkpoint_fp8_serialized moe_quant_algo""",
    {"scale_fmt": ("float", "ue8m0"), **dict.fromkeys(("expert_dtype", "store_dtype"), ("fp8", "fp4", "mxfp4"))},
)
MXFP8_KEYS = KnownKeys(
    KEYS.names,
    {**KEYS.only, "weight_block_size": ([1, 32],), "moe_quant_format": ("nvfp4-pack-quantized",)},
)
FBGEMM_KEYS = KnownKeys(COMMON_KEYS + "activation_scale_ub")


def read_config(section: Config) -> WeightFormat:
    """One scale for each tensor, channel or block."""
    if section.text("fmt", "e4m3") not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise unsupported(f"fp8 {section.text('fmt')}")
    if section.has("weight_block_size"):
        schemes = [Scheme(Encoding.FP8, *read_block_size(section, "weight_block_size"))]
    else:
        schemes = [FP8_BY_TENSOR, FP8_BY_CHANNEL]
    # DeepSeek-V4 stores its experts in FP4, and not every copy of its config says so.
    schemes += [MXFP4, Scheme(Encoding.FP4, block_columns=32, container=torch.int8)]
    return WeightFormat(schemes + _of_requantized_experts(section), transformers_ignore_list(section))


def read_mxfp8_config(section: Config) -> WeightFormat:
    """A power of two for each 32 inputs."""
    return WeightFormat([MXFP8, *_of_requantized_experts(section)], transformers_ignore_list(section))


def _of_requantized_experts(section: Config) -> list[Scheme]:
    """ModelOpt converts only the experts of an FP8 model, and leaves the rest under its old `quant_method`."""
    if not section.has("moe_quant_algo"):
        return list(modelopt.read_config(section).schemes)
    if section.text("moe_quant_algo").upper() != "NVFP4":
        raise unsupported(f"fp8 with experts in {section.text('moe_quant_algo'):.200}")
    return [NVFP4]


def read_fbgemm_config(section: Config) -> WeightFormat:
    """One scale for each channel."""
    return WeightFormat([FP8_BY_CHANNEL], transformers_ignore_list(section))
