"""The `compressed-tensors` format, which llm-compressor writes.

Codes are in `weight` or `weight_packed`, beside `weight_scale` and any `weight_zero_point`, `weight_g_idx` or
`weight_global_scale`.
"""

import regex

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.config_keys import CACHE_KEYS, COMMON_KEYS, KnownKeys, read_block_size
from atom_core.checkpoint.formats.ignore_lists import few_patterns
from atom_core.checkpoint.formats.weight_format import MXFP4, NVFP4, Scheme, WeightFormat, unsupported
from atom_core.kernels.encodings import Encoding

KEYS = KnownKeys(
    COMMON_KEYS
    + CACHE_KEYS
    + """config_groups format ignore quantization_status global_compression_ratio sparsity_config transform_config
    version run_compressed use_optimized_inference"""
)
_GROUP_KEYS = KnownKeys("targets format weights input_activations output_activations")
_WEIGHT_KEYS = KnownKeys(
    "type num_bits symmetric strategy group_size block_structure scale_dtype zp_dtype observer observer_kwargs",
    {"dynamic": (False,), "actorder": ("group", "dynamic", "weight", "static", True, False)},
)


def read_config(section: Config) -> WeightFormat:
    """A scheme for each of its `config_groups`."""
    if section.section("transform_config").values:
        raise unsupported("compressed-tensors with transforms")
    if (sparsity := section.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors {sparsity}")
    groups = section.section("config_groups")
    for group in map(groups.section, groups.values):
        _GROUP_KEYS.check(group)
        _WEIGHT_KEYS.check(group.section("weights"))
    schemes = [
        _scheme(group.section("weights"), group.text("format", section.text("format", "naive-quantized")))
        for group in map(groups.section, groups.values)
        if group.has("weights")
    ]
    entries = set(section.texts("ignore", []))
    expressions = few_patterns([entry.removeprefix("re:") for entry in entries if entry.startswith("re:")])
    try:
        patterns = [regex.compile(expression) for expression in expressions]
    except (regex.error, RecursionError) as error:
        raise section.invalid("ignore", f"a pattern is malformed: {error}") from error

    def ignores(module: str) -> bool:
        try:
            return module in entries or any(pattern.match(module, timeout=1) for pattern in patterns)
        except TimeoutError:
            raise section.invalid("ignore", "a pattern takes too long to match") from None

    # transformers saves a model in this state once it has run it.
    return WeightFormat(schemes, ignores, is_decompressed=section.text("quantization_status", "") == "decompressed")


def _scheme(weights: Config, layout: str) -> Scheme:
    kind = weights.text("type", "int")
    bits = weights.integer("num_bits", 8)
    group = weights.values.get("group_size")
    strategy = weights.text("strategy", "tensor" if group is None else "channel" if group == -1 else "group")
    symmetric = weights.flag("symmetric", True)
    reordered = weights.values.get("actorder") in ("group", "dynamic", True)
    match layout, kind, bits:
        case "float-quantized" | "naive-quantized", "float", 8 if symmetric:
            encoding = Encoding.FP8
        case "int-quantized" | "naive-quantized", "int", _ if bits <= 8:
            encoding = Encoding.INT8
        case "pack-quantized", "int", 4 | 8:
            encoding = Encoding.OFFSET_INT4 if bits == 4 else Encoding.OFFSET_INT8
        case "mxfp4-pack-quantized", "float", 4 if symmetric:
            return MXFP4
        case "nvfp4-pack-quantized", "float", 4 if symmetric and group == NVFP4.block_columns:
            return NVFP4
        case _:
            raise unsupported(f"compressed-tensors {layout} ({kind}{bits})")
    match strategy:
        case "tensor" | "channel":
            return Scheme(encoding, None if strategy == "tensor" else 1, zeros=not symmetric)
        case "group":
            return Scheme(
                encoding, block_columns=weights.integer("group_size"), zeros=not symmetric, reordered=reordered
            )
        case "block":
            return Scheme(encoding, *read_block_size(weights, "block_structure"), zeros=not symmetric)
    raise unsupported(f"compressed-tensors {layout} by {strategy}")
