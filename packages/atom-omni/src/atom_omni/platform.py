"""Omni's view of a CPU, on top of vLLM's."""

import contextlib
import os
import resource
from typing import Any, NoReturn

import torch
from torch import distributed
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

from atom_core import machine
from atom_core.errors import UnsupportedError
from atom_core.hosting import loopback, startup
from atom_vllm.platform import AtomCpuPlatform

# Ranks share the cores, so any number of them fits. Omni only checks that it has enough.
_MOST_RANKS = 256


class _InOrder:
    """A stream or an event, where all work is done by the time that a call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize = _nothing

    def query(self) -> bool:
        return True


class AtomOmniPlatform(OmniPlatform, AtomCpuPlatform):
    """The platform that ATOM supplies where there is no accelerator. It serves diffusion stages only."""

    _omni_enum = OmniPlatformEnum.OOT
    device_control_env_var = "ATOM_VISIBLE_RANKS"
    Stream = Event = current_stream = _InOrder

    @classmethod
    def stream(cls, stream: object) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @classmethod
    def get_omni_ar_worker_cls(cls) -> NoReturn:
        raise UnsupportedError("ATOM serves only diffusion stages in omni. Serve a language model without --omni.")

    get_omni_generation_worker_cls = get_omni_ar_worker_cls

    @classmethod
    def get_default_stage_config_path(cls) -> str:
        return "vllm_omni/deploy"

    @classmethod
    def get_diffusion_worker_cls(cls) -> str:
        return "atom_omni.serving.worker.AtomWorker"

    @classmethod
    def get_diffusion_model_runner_cls(cls) -> str:
        return "atom_omni.runner.AtomModelRunner"

    @classmethod
    def get_diffusion_attn_backend_cls(cls, selected_backend: str | None, head_size: int, **options: Any) -> str:
        if selected_backend and selected_backend.upper() != "TORCH_SDPA":
            raise UnsupportedError(
                f"ATOM does not support the attention back end {selected_backend} on a CPU. Choose TORCH_SDPA, or none."
            )
        return "atom_omni.attention.AtomBackend"

    @classmethod
    def init_diffusion_worker_vllm_config(cls, vllm_config: Any) -> None:
        rank, ranks, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        machine.claim_share(rank, ranks)
        startup.claim_threads()
        if distributed.is_initialized():
            return
        # Omni's ranks are all on this machine, but its own rendezvous would listen on every address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = loopback.Store(loopback.ADDRESS, port, ranks, is_master=rank == 0)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)

    @classmethod
    def prepare_diffusion_op_runtime(cls, op_name: str, **kwargs: Any) -> None:
        if op_name == "fused_moe":
            from atom_omni import moe_runner

            moe_runner.prepare()

    @classmethod
    def register_additional_diffusion_fused_moe_hooks(cls, moe_runner: Any) -> None:
        from atom_omni import moe

        moe_runner.register_forward_pre_hook(moe.pre_forward, with_kwargs=True)

    @classmethod
    def reset_diffusion_fused_moe_forward_context(cls) -> None:
        from atom_omni import moe

        moe.reset()

    @classmethod
    def get_torch_device(cls, local_rank: int | None = None) -> torch.device:
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls) -> int:
        return _MOST_RANKS

    @classmethod
    def get_device_version(cls) -> None:
        return None

    @classmethod
    def get_free_memory(cls, device: torch.device | None = None) -> int:
        return machine.usable_memory().available

    @classmethod
    def get_device_memory(cls, device: torch.device | None = None) -> tuple[int, int]:
        memory = machine.usable_memory()
        return memory.available, memory.total

    @classmethod
    def supports_torch_inductor(cls) -> bool:
        return False

    @classmethod
    def is_available(cls) -> bool:
        """Omni asks this before it reads an accelerator's peak memory."""
        return False

    @classmethod
    def reset_peak_memory_stats(cls) -> None:
        """Linux keeps one peak for the life of a process."""

    @classmethod
    def max_memory_allocated(cls) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    max_memory_reserved = max_memory_allocated

    @classmethod
    def synchronize(cls) -> None:
        """Nothing is ever pending."""

    @classmethod
    def empty_cache(cls) -> None:
        """There is none."""
