"""vLLM's view of a CPU."""

from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from atom_core import machine


class AtomCpuPlatform(Platform):
    """The platform that ATOM supplies where there is no accelerator."""

    # Not PlatformEnum.CPU, which makes vLLM call compiled ops that its stock wheel lacks.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from atom_vllm import compat, patches
        from atom_vllm.guards import refusals

        patches.apply_to_config()
        if (media := compat.option(vllm_config, "model_config.multimodal_config")) is not None:
            refusals.restrict_media(media)
            if vllm_config.model_config.runner_type == "pooling":  # ATOM embeds only text
                media.language_model_only = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        # It hides the scheduler behind a device's work, and here there is no device to hide behind.
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from atom_vllm.connectors import config as connectors
        from atom_vllm.guards import refusals
        from atom_vllm.translation import checkpoint

        vllm_config.parallel_config.disable_custom_all_reduce = True
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "atom_vllm.worker.AtomWorker"
        if vllm_config.model_config is not None:
            refusals.check(vllm_config)
            checkpoint.take_over(vllm_config)
            connectors.take_over(vllm_config)

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled ops are for GPUs, and none is used."""

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        # vLLM reads this as a GPU's class, and would give a large machine steps of many seconds.
        return min(machine.usable_memory().total, 64 << 30)

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return machine.private_memory()

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return machine.usable_cores()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has already seeded the CPU's generator."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """vLLM's NIXL connector would confine the worker to the last core of each node that is listed here."""
        return []

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
