"""Reads `quantization_config`: which ways of storing weights a checkpoint may use. Only weights are quantized here."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats import auto_round, compressed_tensors, fp8, gptq_awq, modelopt, mxfp4, quark
from atom_core.checkpoint.formats.config_keys import COMMON_KEYS, KnownKeys
from atom_core.checkpoint.formats.weight_format import WeightFormat, unsupported
from atom_core.kernels.matrix import BLOCK_UNIT


class _Method(NamedTuple):
    read: Callable[[Config], WeightFormat]
    keys: KnownKeys


_METHODS = {
    "auto-round": _Method(auto_round.read_config, auto_round.KEYS),
    "awq": _Method(gptq_awq.read_awq_config, gptq_awq.AWQ_KEYS),
    "compressed-tensors": _Method(compressed_tensors.read_config, compressed_tensors.KEYS),
    "fbgemm_fp8": _Method(fp8.read_fbgemm_config, fp8.FBGEMM_KEYS),
    "fp8": _Method(fp8.read_config, fp8.KEYS),
    # Each tensor of a GGUF file names its own type.
    "gguf": _Method(lambda section: WeightFormat(), KnownKeys(COMMON_KEYS + "gguf_file")),
    "gptq": _Method(gptq_awq.read_gptq_config, gptq_awq.GPTQ_KEYS),
    "mxfp4": _Method(mxfp4.read_config, mxfp4.KEYS),
    "mxfp8": _Method(fp8.read_mxfp8_config, fp8.MXFP8_KEYS),
    "quark": _Method(quark.read_config, quark.KEYS),
}


def read_weight_format(config: Config) -> WeightFormat:
    """Raises CheckpointError, with the format's name, for one that ATOM does not read."""
    section = config.format_section
    if not section.values:
        return WeightFormat()
    method = section.text("quant_method", "of this quantization_config")
    # ModelOpt's older exports name no method, and hf_quant_config.json nests its settings.
    nested = section.section("quantization") if section.has("quantization") else section
    if "quant_algo" in nested.values and method not in _METHODS:
        for one in (section, nested):
            modelopt.KEYS.check(one)
        return modelopt.read_config(nested)
    if method not in _METHODS:
        raise unsupported(method)
    weight_format = _METHODS[method].read(section)
    _METHODS[method].keys.check(section)
    for scheme in weight_format.schemes:
        if (scheme.block_columns or BLOCK_UNIT) % BLOCK_UNIT:
            raise unsupported(f"{method} with groups of {scheme.block_columns}")
    return replace(weight_format, name=method)
