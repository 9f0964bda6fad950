"""vllm-omni's command, for `atom serve`. It imports no vLLM."""

from atom_core.hosting.command import Command, Service
from atom_core.hosting.loopback import ADDRESS
from atom_vllm.command import NO_REPORTS


def command(service: Service) -> Command:
    """For a diffusion pipeline."""
    return Command(["vllm", "serve", service.model], {"--omni": [], "--host": [ADDRESS]}, NO_REPORTS)
