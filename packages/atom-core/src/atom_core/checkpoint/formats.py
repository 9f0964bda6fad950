"""Reads `quantization_config`: which ways of storing weights a checkpoint may use.

Only weights are quantized here. `format_keys` lists each key that a format may have, and any other is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import regex
import torch

from atom_core.checkpoint import format_keys, limits
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import too_large
from atom_core.errors import CheckpointError
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import BLOCK_UNIT, Encoding

_UNQUANTIZED = "unquantized"
_BESIDE_COMPRESSED = ("_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")


@dataclass(frozen=True)
class Scheme:
    """One way to store a quantized matrix: its encoding, and the block of weights that shares a scale."""

    encoding: Encoding
    block_rows: int | None = 1
    """None spans the matrix."""
    block_columns: int | None = None
    zeros: bool = False
    container: torch.dtype | None = None
    """The type that its bytes are stored as, if not the usual one."""
    global_scale: bool = False
    """Whether the scales are E4M3, under one float for the whole matrix."""
    reordered: bool = False
    """Whether a tensor says which group each input belongs to."""

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.container or _STORAGE[self.encoding].dtype

    @property
    def values_per_item(self) -> int:
        return _STORAGE[self.encoding].values_per_item


class _Storage(NamedTuple):
    dtype: torch.dtype
    values_per_item: int


# The tensor that checkpoints pack each encoding into.
_STORAGE = {
    Encoding.FP8: _Storage(torch.float8_e4m3fn, values_per_item=1),
    Encoding.INT8: _Storage(torch.int8, values_per_item=1),
    Encoding.OFFSET_INT8: _Storage(torch.int32, values_per_item=4),
    Encoding.OFFSET_INT4: _Storage(torch.int32, values_per_item=8),
    Encoding.FP4: _Storage(torch.uint8, values_per_item=2),
}
_MXFP4 = Scheme(Encoding.FP4, block_columns=32)
_NVFP4 = Scheme(Encoding.FP4, block_columns=16, global_scale=True)
_FP8_BY_TENSOR = Scheme(Encoding.FP8, block_rows=None)
_FP8_BY_CHANNEL = Scheme(Encoding.FP8)
_MODELOPT_SCHEMES = {
    "FP8": _FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_CHANNEL,
    "FP8_PB_WO": Scheme(Encoding.FP8, 128, 128),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


@dataclass(frozen=True)
class Packing:
    """How GPTQ or AWQ has packed its matrices. A module's own tensors may show other bits or another group size."""

    method: Literal["gptq", "awq"]
    bits: int
    group_size: int | None
    """None spans the row."""
    symmetric: bool | None = False
    """None if it may differ by module, or the config does not say."""
    reordered: bool = False
    zeros_less_one: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """The stored tensors decide which modules are quantized, since ignore lists are often incomplete."""

    schemes: Sequence[Scheme] = ()
    ignores: Callable[[str], bool] = lambda module: False
    name: str = _UNQUANTIZED
    packing: Packing | None = None
    is_decompressed: bool = False
    """Whether scales may be left beside weights that they have already been multiplied into."""

    @property
    def is_quantized(self) -> bool:
        return self.name != _UNQUANTIZED

    def spent(self, dtypes: Mapping[str, torch.dtype]) -> set[str]:
        """Of the tensors with these names and types, those that are left beside a decompressed matrix."""
        plain = (name for name in dtypes if self.is_decompressed and dtypes[name] in FLOAT_DTYPES)
        return {name + suffix for name in plain if name.endswith(".weight") for suffix in _BESIDE_COMPRESSED}


def read_weight_format(config: Config) -> WeightFormat:
    """Raises CheckpointError, with the format's name, for one that ATOM does not read."""
    section = config.format_section
    if not section.values:
        return WeightFormat()
    method = section.text("quant_method", "of this quantization_config")
    # ModelOpt's older exports name no method, and hf_quant_config.json nests its settings.
    modelopt = section.section("quantization") if section.has("quantization") else section
    if "quant_algo" in modelopt.values and method not in _READERS:
        for one in (section, modelopt):
            format_keys.MODELOPT.check(one)
        return _modelopt(modelopt)
    if method not in _READERS:
        raise _unsupported(method)
    weight_format = _READERS[method](section)
    format_keys.BY_METHOD[method].check(section)
    for scheme in weight_format.schemes:
        if (scheme.block_columns or BLOCK_UNIT) % BLOCK_UNIT:
            raise _unsupported(f"{method} with groups of {scheme.block_columns}")
    return replace(weight_format, name=method)


def _unsupported(name: str) -> CheckpointError:
    return CheckpointError(
        f"ATOM does not support the weight format {name}. It reads unquantized weights, GGUF, AWQ, GPTQ, FP8, MXFP4, "
        "NVFP4, and compressed-tensors' INT4 and INT8. "
        "Use the model in one of those, or make one from its unquantized checkpoint with `atom quantize`."
    )


def _block(section: Config, key: str) -> tuple[int, int]:
    sizes = section.integers(key)
    if len(sizes) != 2 or 0 in sizes:
        raise section.invalid(key, "must be a number of rows and a number of columns")
    return sizes[0], sizes[1]


def _few(patterns: list[str]) -> list[str]:
    """Patterns are compiled one by one, and each is tried on every module."""
    if (length := sum(map(len, patterns))) > limits.PATTERN_CHARACTERS:
        raise too_large("the weight format's ignore list", length, "characters of patterns", limits.PATTERN_CHARACTERS)
    return patterns


def _transformers_ignore_list(section: Config) -> Callable[[str], bool]:
    """An entry is some consecutive components of a module's name, so `gate` does not match `gate_proj`."""
    entries = section.texts("modules_to_not_convert", []) + section.texts("ignored_layers", [])
    whole_parts = set(entries)
    globs = _few([f"*.{entry}.*" for entry in entries if "*" in entry])

    def ignores(module: str) -> bool:
        parts = module.split(".")
        within = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not whole_parts.isdisjoint(within) or any(fnmatchcase(f".{module}.", glob) for glob in globs)

    return ignores


def _fp8(section: Config) -> WeightFormat:
    if section.text("fmt", "e4m3") not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise _unsupported(f"fp8 {section.text('fmt')}")
    if section.has("weight_block_size"):
        schemes = [Scheme(Encoding.FP8, *_block(section, "weight_block_size"))]
    else:
        schemes = [_FP8_BY_TENSOR, _FP8_BY_CHANNEL]
    # DeepSeek-V4 stores its experts in FP4, and not every copy of its config says so.
    schemes += [_MXFP4, Scheme(Encoding.FP4, block_columns=32, container=torch.int8)]
    return WeightFormat(schemes, _transformers_ignore_list(section))


def _mxfp4(section: Config) -> WeightFormat:
    return WeightFormat([_MXFP4], _transformers_ignore_list(section))


def _fbgemm_fp8(section: Config) -> WeightFormat:
    return WeightFormat([_FP8_BY_CHANNEL], _transformers_ignore_list(section))


def _modelopt(section: Config) -> WeightFormat:
    if not section.has("quant_algo"):  # only its cache is quantized
        return WeightFormat()
    layers = [section]
    if section.text("quant_algo") == "MIXED_PRECISION":
        by_name = section.section("quantized_layers")
        layers = [by_name.section(name) for name in by_name.values]
        for layer in layers:
            format_keys.MODELOPT.check(layer)
    algorithms = sorted({layer.text("quant_algo") for layer in layers})
    for algorithm in algorithms:
        if algorithm not in _MODELOPT_SCHEMES:
            raise _unsupported(f"modelopt {algorithm}")
    return WeightFormat([_MODELOPT_SCHEMES[algorithm] for algorithm in algorithms], name="modelopt")


def _group_size(section: Config, key: str, method: str) -> int | None:
    if section.values.get(key) == -1:
        return None
    if section.integer(key, 128) % BLOCK_UNIT:
        raise _unsupported(f"{method} with groups of {section.integer(key)}")
    return section.integer(key, 128)


def _awq(section: Config) -> WeightFormat:
    """AutoAWQ's own file, transformers and GPTQModel spell its keys in three ways."""
    bits = section.integer(section.first_of("w_bit", "bits"))
    layouts = {section.text(key, "gemm").lower() for key in ("version", "format", "checkpoint_format")}
    if section.text("backend", "") == "llm-awq":
        layouts.add("llm-awq")
    if bits != 4 or layouts != {"gemm"}:
        raise _unsupported(f"awq {' '.join(layouts - {'gemm'}) or 'gemm'} in {bits} bits")
    group_size = _group_size(section, section.first_of("q_group_size", "group_size"), "awq")
    symmetric = False if section.flag("zero_point", True) else None
    return WeightFormat(packing=Packing("awq", bits, group_size, symmetric))


def _gptq(section: Config) -> WeightFormat:
    bits = section.integer("bits")
    layout = section.text(section.first_of("checkpoint_format", "format"), "gptq").lower()
    if section.flag("is_marlin_format", False):
        layout = "marlin"
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        raise _unsupported(f"gptq ({layout}) in {bits} bits")
    for key in ("rotation", "adapter"):
        if section.values.get(key):
            raise _unsupported(f"gptq with {key}")
    group_size = _group_size(section, "group_size", "gptq")
    packing = Packing(
        "gptq",
        bits,
        group_size,
        symmetric=_gptq_symmetry(section),
        reordered=section.flag("desc_act", False) and group_size is not None,
        zeros_less_one=layout == "gptq",
    )
    return WeightFormat(packing=packing)


def _gptq_symmetry(section: Config) -> bool | None:
    """GPTQModel's `dynamic` overrides settings by module. The tensors show the bits, the groups and their order."""
    dynamic = section.section("dynamic")
    overrides = [dynamic.section(pattern) for pattern in dynamic.values if dynamic.values[pattern]]
    for override in overrides:
        format_keys.GPTQ_OVERRIDE.check(override)
    stated = {one.flag("sym") for one in (section, *overrides) if one.has("sym")}
    return stated.pop() if section.has("sym") and len(stated) == 1 else None


def _gguf(section: Config) -> WeightFormat:
    """Each of its tensors names its own type."""
    return WeightFormat()


def _compressed_tensors(section: Config) -> WeightFormat:
    if section.section("transform_config").values:
        raise _unsupported("compressed-tensors with transforms")
    if (sparsity := section.section("sparsity_config").text("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors {sparsity}")
    groups = section.section("config_groups")
    for group in map(groups.section, groups.values):
        format_keys.COMPRESSED_GROUP.check(group)
        format_keys.COMPRESSED_WEIGHTS.check(group.section("weights"))
    schemes = [
        _compressed_scheme(group.section("weights"), group.text("format", section.text("format", "naive-quantized")))
        for group in map(groups.section, groups.values)
        if group.has("weights")
    ]
    entries = set(section.texts("ignore", []))
    expressions = _few([entry.removeprefix("re:") for entry in entries if entry.startswith("re:")])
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


def _compressed_scheme(weights: Config, layout: str) -> Scheme:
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
            return _MXFP4
        case "nvfp4-pack-quantized", "float", 4 if symmetric and group == _NVFP4.block_columns:
            return _NVFP4
        case _:
            raise _unsupported(f"compressed-tensors {layout} ({kind}{bits})")
    match strategy:
        case "tensor" | "channel":
            return Scheme(encoding, None if strategy == "tensor" else 1, zeros=not symmetric)
        case "group":
            return Scheme(
                encoding, block_columns=weights.integer("group_size"), zeros=not symmetric, reordered=reordered
            )
        case "block":
            return Scheme(encoding, *_block(weights, "block_structure"), zeros=not symmetric)
    raise _unsupported(f"compressed-tensors {layout} by {strategy}")


def _quark(section: Config) -> WeightFormat:
    if (stored_as := section.section("export").text("weight_format", "real_quantized")) != "real_quantized":
        raise _unsupported(f"quark {stored_as}")
    if "rotation" in str(section.values.get("algo_config")).lower():
        raise _unsupported("quark with rotations")
    format_keys.QUARK_EXPORT.check(section.section("export"))
    algorithms = section.values.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
        if name not in format_keys.QUARK_ALGORITHMS:
            raise _unsupported(f"quark with {name!s:.60}")
    layers = [section.section("global_quant_config")]
    for overrides in map(section.section, ("layer_quant_config", "layer_type_quant_config")):
        layers += map(overrides.section, overrides.values)
    for layer in layers:
        format_keys.QUARK_LAYER.check(layer)
    excluded = section.texts("exclude", [])
    names = set(excluded)
    globs = _few([entry for entry in excluded if "*" in entry])
    return WeightFormat(
        [_quark_scheme(layer) for layer in layers if layer.has("weight")],
        lambda module: module in names or any(fnmatchcase(module, glob) for glob in globs),
    )


def _quark_scheme(layer: Config) -> Scheme:
    if isinstance(layer.values["weight"], list):
        raise _unsupported("quark with several stages")
    weight = layer.section("weight")
    format_keys.QUARK_WEIGHT.check(weight)
    match weight.text("dtype"), weight.text("qscheme", ""):
        case "fp8_e4m3", "per_tensor":
            return _FP8_BY_TENSOR
        case "fp8_e4m3", "per_channel" if weight.values.get("ch_axis") in (0, None):
            return _FP8_BY_CHANNEL
        case "fp8_e4m3", "per_block":
            return Scheme(Encoding.FP8, *_block(weight, "block_size"))
        case "fp4", "per_group" if (weight.integer("group_size"), weight.text("scale_format", "")) == (32, "e8m0"):
            weight.require({"ch_axis": (-1, 1)})
            return _MXFP4
    raise _unsupported(f"quark {weight.text('dtype')} {weight.text('qscheme', '')}")


_READERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm_fp8,
    "fp8": _fp8,
    "gguf": _gguf,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "quark": _quark,
}
