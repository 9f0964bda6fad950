"""AMD's Quark: FP8 or MXFP4 in `weight`, with its scales in `weight_scale`."""

from fnmatch import fnmatchcase

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.config_keys import COMMON_KEYS, KnownKeys, read_block_size
from atom_core.checkpoint.formats.ignore_lists import few_patterns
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
    + """global_quant_config layer_quant_config layer_type_quant_config exclude export algo_config version
    kv_cache_quant_config kv_cache_post_rope softmax_quant_spec quant_mode pack_method packed_modules_mapping"""
)
_EXPORT_KEYS = KnownKeys("weight_format pack_method kv_cache_group min_kv_scale weight_merge_groups")
_LAYER_KEYS = KnownKeys("weight input_tensors output_tensors target_device")
_WEIGHT_KEYS = KnownKeys(
    """dtype qscheme ch_axis group_size block_size scale_format scale_type scale_calculation_mode zero_point_type
    round_method observer_cls enable_buffer_reuse max_input_numel""",
    {"symmetric": (True,), "is_dynamic": (False,)},
)
_ALGORITHMS = ("smooth", "smoothquant", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos")
"""Those that leave nothing to do but multiply by the stored weights."""


def read_config(section: Config) -> WeightFormat:
    """The global scheme, and those of any layers that override it."""
    if (stored_as := section.section("export").text("weight_format", "real_quantized")) != "real_quantized":
        raise unsupported(f"quark {stored_as}")
    if "rotation" in str(section.values.get("algo_config")).lower():
        raise unsupported("quark with rotations")
    _EXPORT_KEYS.check(section.section("export"))
    algorithms = section.values.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
        if name not in _ALGORITHMS:
            raise unsupported(f"quark with {name!s:.60}")
    layers = [section.section("global_quant_config")]
    for overrides in map(section.section, ("layer_quant_config", "layer_type_quant_config")):
        layers += map(overrides.section, overrides.values)
    for layer in layers:
        _LAYER_KEYS.check(layer)
    excluded = section.texts("exclude", [])
    names = set(excluded)
    globs = few_patterns([entry for entry in excluded if "*" in entry])
    return WeightFormat(
        [_scheme(layer) for layer in layers if layer.has("weight")],
        lambda module: module in names or any(fnmatchcase(module, glob) for glob in globs),
    )


def _scheme(layer: Config) -> Scheme:
    if isinstance(layer.values["weight"], list):
        raise unsupported("quark with several stages")
    weight = layer.section("weight")
    _WEIGHT_KEYS.check(weight)
    match weight.text("dtype"), weight.text("qscheme", ""):
        case "fp8_e4m3", "per_tensor":
            return FP8_BY_TENSOR
        case "fp8_e4m3", "per_channel" if weight.values.get("ch_axis") in (0, None):
            return FP8_BY_CHANNEL
        case "fp8_e4m3", "per_block":
            return Scheme(Encoding.FP8, *read_block_size(weight, "block_size"))
        case "fp4", "per_group" if (weight.integer("group_size"), weight.text("scale_format", "")) == (32, "e8m0"):
            weight.require({"ch_axis": (-1, 1)})
            return MXFP4
    raise unsupported(f"quark {weight.text('dtype')} {weight.text('qscheme', '')}")
