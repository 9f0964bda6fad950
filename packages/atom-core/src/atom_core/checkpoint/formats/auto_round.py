"""Intel's AutoRound, whose own format holds GPTQ's or AWQ's tensors under another name."""

from dataclasses import replace

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats import gptq_awq
from atom_core.checkpoint.formats.config_keys import KnownKeys
from atom_core.checkpoint.formats.weight_format import WeightFormat, unsupported

_CACHE = "static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity "
KEYS = KnownKeys(gptq_awq.SHARED_KEYS + _CACHE + "packing_format extra_config", gptq_awq.SHARED_VALUES)
_OVERRIDE_KEYS = KnownKeys(gptq_awq.TUNING_KEYS + "bits group_size sym data_type")

_DEFAULT_PACKING = "auto_round:auto_gptq"
_LAYOUTS = {
    **dict.fromkeys((_DEFAULT_PACKING, "auto", "auto_round:gptq", "auto_round:gptq:exllamav2"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_UNQUANTIZED_BITS = 16


def read_config(section: Config) -> WeightFormat:
    """`extra_config` overrides settings by module."""
    packing_name = _packing_name(section)
    if packing_name not in _LAYOUTS:
        raise unsupported(f"auto-round packed as {packing_name:.200}")
    layout = _LAYOUTS[packing_name]
    by_module = section.section("extra_config")
    overrides = [by_module.section(module) for module in by_module.values]
    for override in overrides:
        _OVERRIDE_KEYS.check(override)
    default_bits = section.integer("bits")
    quantized = [one for one in overrides if one.integer("bits", default_bits) < _UNQUANTIZED_BITS]
    for one in (section, *quantized):
        bits = one.integer("bits", default_bits)
        data_type = one.text("data_type", "int")
        if bits not in ((4,) if layout == "awq" else (4, 8)) or data_type != "int":
            raise unsupported(f"auto-round ({layout}) in {bits} bits of {data_type:.200}")

    if layout == "awq":
        return gptq_awq.read_awq_config(section)
    packing = gptq_awq.read_gptq_config(section.with_values({"checkpoint_format": layout})).packing
    assert packing
    return WeightFormat(packing=replace(packing, symmetric=gptq_awq.shared_symmetry(section, quantized)))


def _packing_name(section: Config) -> str:
    """Early releases wrote it as the `backend`, which now picks a kernel."""
    backend = section.text("backend", "")
    return section.text("packing_format", backend if backend.startswith("auto_round") else _DEFAULT_PACKING)
