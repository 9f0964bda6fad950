"""The ATOM_* variables. docs/settings.md describes them."""

import os
from dataclasses import dataclass

CPU_ISAS = ("amx", "avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2", "i8mm", "dotprod", "portable")
"""The builds of the CPU kernels, best first."""

LOG_LEVEL = "ATOM_LOG_LEVEL"

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


@dataclass(frozen=True)
class Settings:
    """One field for each variable: ATOM_THREADS is `threads`."""

    kernels: str | None = None
    cpu_isa: str | None = None
    threads: int | None = None
    quantize: str | None = None
    exact_activations: bool = False
    huge_pages: bool = False
    drafts: bool = True
    fixed_drafts: bool = False
    truncate: bool = False
    gpu: bool = False
    log_level: str | None = None
    disable_vllm_plugin: bool = False
    disable_sglang_plugin: bool = False
    disable_omni_plugin: bool = False

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(
            kernels=_choice("ATOM_KERNELS", ("aiter", "flashinfer", "triton", "cpu", "reference")),
            cpu_isa=_choice("ATOM_CPU_ISA", CPU_ISAS),
            threads=_count("ATOM_THREADS"),
            quantize=_choice("ATOM_QUANTIZE", ("int8", "int4")),
            exact_activations=_flag("ATOM_EXACT_ACTIVATIONS"),
            huge_pages=_flag("ATOM_HUGE_PAGES"),
            drafts=_flag("ATOM_DRAFTS", default=True),
            fixed_drafts=_flag("ATOM_FIXED_DRAFTS"),
            truncate=_flag("ATOM_TRUNCATE"),
            gpu=_flag("ATOM_GPU"),
            log_level=_choice(LOG_LEVEL, ("debug", "info", "warning", "error")),
            disable_vllm_plugin=_flag("ATOM_DISABLE_VLLM_PLUGIN"),
            disable_sglang_plugin=_flag("ATOM_DISABLE_SGLANG_PLUGIN"),
            disable_omni_plugin=_flag("ATOM_DISABLE_OMNI_PLUGIN"),
        )


def _text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip().lower() or None


def _choice(variable: str, allowed: tuple[str, ...]) -> str | None:
    value = _text(variable)
    if value is not None and value not in allowed:
        raise ValueError(f"{variable}={value} is not valid. Use one of: {', '.join(allowed)}.")
    return value


def _flag(variable: str, default: bool = False) -> bool:
    value = _choice(variable, _TRUE + _FALSE)
    return default if value is None else value in _TRUE


def _count(variable: str) -> int | None:
    value = _text(variable)
    if value is None:
        return None
    if not value.isdecimal() or int(value) == 0:
        raise ValueError(f"{variable}={value} is not valid. Use a whole number of at least 1.")
    return int(value)
