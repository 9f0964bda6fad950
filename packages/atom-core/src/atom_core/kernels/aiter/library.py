"""Finds AMD's AITER. PyPI's `aiter` is an unrelated library of the same import name."""

import importlib
import os
from typing import Any

from atom_core import machine
from atom_core.errors import UnavailableError

TARGETS = ("gfx942", "gfx950")
_MODULES = ("fused_moe", "mla", "tuned_gemm", "ops.shuffle", "ops.triton.attention.unified_attention")


def load(target: str) -> Any:
    """The `aiter` module, with the submodules that ATOM calls. Raises UnavailableError with the reason."""
    if target not in TARGETS:
        raise UnavailableError(f"AITER runs on {' and '.join(TARGETS)}, not on {target}")
    if machine.version_of("amd-aiter") is None:
        raise UnavailableError("amd-aiter is not installed")
    if machine.version_of("aiter") is not None:
        raise UnavailableError(
            "the unrelated package aiter has overwritten amd-aiter. Uninstall it, and reinstall AMD's"
        )
    # From a batch of 32 it would go over to a kernel that takes the length of a plan's buffer for that of its content.
    os.environ["AITER_MLA_DECODE_PERSISTENT_MAX_BATCH"] = "0"
    try:
        for name in _MODULES:
            importlib.import_module(f"aiter.{name}")
        return importlib.import_module("aiter")
    except Exception as error:  # it probes the device, and raises whatever that does
        raise UnavailableError(f"amd-aiter did not import: {error}") from error
