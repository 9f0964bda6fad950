"""Picks a back end, once per model."""

import logging

import torch

from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.interface import FLOAT_DTYPES, Kernels, UnavailableError
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.settings import Settings

logger = logging.getLogger(__name__)


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"ATOM does not support the dtype {dtype}. Use float32, bfloat16 or float16.")
    settings = Settings.from_environment()
    if settings.kernels == ReferenceKernels.name:
        return ReferenceKernels()
    try:
        return CpuKernels(device, isa=settings.cpu_isa, threads=settings.threads)
    except UnavailableError as reason:
        if settings.kernels or settings.cpu_isa:
            raise
        logger.warning("ATOM is falling back to its slow reference kernels: %s", reason)
        return ReferenceKernels()
