"""The `fp8` and `fbgemm_fp8` formats: E4M3 in `weight`, with its scales in `weight_scale` or `weight_scale_inv`."""

import torch

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats import modelopt
from atom_core.checkpoint.formats.config_keys import CACHE_KEYS, COMMON_KEYS, KnownKeys, read_block_size
from atom_core.checkpoint.formats.ignore_lists import transformers_ignore_list
from atom_core.checkpoint.formats.weight_format import (
    FP8_BY_CHANNEL,
    FP8_BY_TENSOR,
    MXFP4,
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
    return WeightFormat(schemes, transformers_ignore_list(section))


def read_fbgemm_config(section: Config) -> WeightFormat:
    """One scale for each channel."""
    return WeightFormat([FP8_BY_CHANNEL], transformers_ignore_list(section))
