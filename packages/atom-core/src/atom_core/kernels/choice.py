"""Picks a back end, once per model."""

import logging

import torch

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_core.kernels.arguments import Capacity, LentAttention
from atom_core.kernels.cpu import native, self_check
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.interface import FLOAT_DTYPES, Kernels
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.tuning import Candidate, TunedKernels
from atom_core.settings import Settings

logger = logging.getLogger(__name__)

_SMALLEST = Capacity()


def choose_kernels(
    device: torch.device, dtype: torch.dtype, capacity: Capacity = _SMALLEST, lent: LentAttention | None = None
) -> Kernels:
    """The fastest back end for the device, or the one that ATOM_KERNELS forces. Only an unforced one falls back."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"ATOM does not support the dtype {dtype}. Use float32, bfloat16 or float16.")
    settings = Settings.from_environment()
    if settings.kernels == ReferenceKernels.name:
        return ReferenceKernels()
    try:
        if settings.kernels in ("aiter", "flashinfer", "triton") or (device.type == "cuda" and not settings.kernels):
            return _for_gpu(device, dtype, capacity, settings, lent)
        return _for_cpu(device, dtype, settings)
    except UnavailableError as reason:
        if settings.kernels or settings.cpu_isa:
            raise
        logger.warning("ATOM is falling back to its slow reference kernels: %s", reason)
        return ReferenceKernels()


def host_layout() -> MemoryLayout:
    """Converts weights on the CPU for a model on another device, with as many threads as its host has left torch."""
    try:
        return CpuKernels(torch.device("cpu"), Settings.from_environment().cpu_isa, torch.get_num_threads()).layout
    except UnavailableError as reason:
        logger.warning("ATOM is converting weights with its slow reference kernels: %s", reason)
        return ReferenceKernels().layout


def _for_cpu(device: torch.device, dtype: torch.dtype, settings: Settings) -> Kernels:
    """The best build that passes its self-check."""
    if variable := machine.openmp_binding():
        logger.warning("%s leaves ATOM only one core. Unset it, and choose cores with taskset or numactl.", variable)
    is_exact = dtype == torch.float32 or settings.exact_activations
    for isa in [settings.cpu_isa] if settings.cpu_isa else native.runnable_isas():
        kernels = CpuKernels(device, isa, settings.threads, rounds_activations=not is_exact)
        fault = self_check.fault_of_build(isa)
        if fault is None:
            return kernels
        logger.warning("ATOM is leaving out its %s kernels, which failed their self-check: %s.", isa, fault)
    raise UnavailableError(f"the {isa} build failed its self-check: {fault}")


def _for_gpu(
    device: torch.device, dtype: torch.dtype, capacity: Capacity, settings: Settings, lent: LentAttention | None
) -> Kernels:
    """The device's libraries, and then Triton, behind the self-check."""
    try:
        from atom_core.kernels.aiter.backend import AiterKernels
        from atom_core.kernels.checked.backend import CheckedKernels
        from atom_core.kernels.checked.tuner import time_on_gpu
        from atom_core.kernels.nvidia.flash_attention import FlashAttentionKernels
        from atom_core.kernels.nvidia.flashinfer import FlashInferKernels
        from atom_core.kernels.triton.backend import TritonKernels
        from atom_core.kernels.triton.launching import Launcher, target_of
    except ImportError as error:
        raise UnavailableError(f"Triton did not import: {error}") from error

    forced = settings.kernels
    triton = TritonKernels(device, capacity, Launcher(device, target_of(device), not settings.exact_activations))
    backends: list[Candidate] = []
    if lent and not forced and dtype.itemsize == 2:
        backends.append(FlashAttentionKernels(triton, lent))
    wanted = forced or ("aiter" if torch.version.hip else "flashinfer")
    if library := {"aiter": AiterKernels, "flashinfer": FlashInferKernels}.get(wanted):
        try:
            backends.append(library(triton, dtype))
        except UnavailableError as reason:
            if forced:
                raise
            logger.warning("ATOM is going without %s: %s.", wanted, reason)
    if device.type == "cpu" and not backends:
        return triton  # the interpreter is for tests, which make their own comparisons
    timer = time_on_gpu if device.type == "cuda" else None
    return CheckedKernels([*backends, triton], device, dtype, timer)  # type: ignore[abstract]


def backend_names(kernels: Kernels) -> list[str]:
    """The back ends that its ops may run on."""
    return [backend.name for backend in kernels.backends] if isinstance(kernels, TunedKernels) else [kernels.name]
