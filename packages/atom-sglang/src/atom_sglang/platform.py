"""SGLang's view of a CPU."""

from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.interface import PlatformCapabilities, PlatformEnum

from atom_core import machine
from atom_core.errors import UnavailableError
from atom_sglang import installation
from atom_sglang.names import NAME


class AtomCpuPlatform(CpuSRTPlatform):
    """The platform that ATOM supplies where there is no accelerator."""

    # Not PlatformEnum.CPU, which makes SGLang call compiled ops that its stock wheel lacks.
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def apply_server_args_defaults(self, server_args: Any) -> None:
        from atom_sglang.guards import arguments

        loaded = installation.install.cache_info().currsize
        installation.install()
        if not loaded:
            raise UnavailableError(
                "ATOM's hooks came too late. Call sglang.srt.plugins.load_plugins() before launching."
            )
        arguments.apply_cpu_defaults(server_args)

    def post_load_model(self, model: Any) -> None:
        from atom_sglang.translation.model import AtomModel

        if not isinstance(model, AtomModel):
            raise UnavailableError(
                f"SGLang loaded {type(model)}, not ATOM's model. Remove the plugin that replaced it."
            )

    def get_default_attention_backend(self) -> str:
        return NAME

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from atom_sglang.translation import pools

        return pools.BY_KIND.get(kind)

    def get_device(self, device_id: int = 0) -> str:
        return "cpu"

    def get_device_total_memory(self, device_id: int = 0) -> int:
        return machine.usable_memory().total

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def empty_cache(self) -> None:
        """There is none. The base class would collect garbage, which stalls the scheduler."""
