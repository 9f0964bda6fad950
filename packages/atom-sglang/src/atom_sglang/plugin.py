"""The entry points. Any program that imports SGLang may call them, so they select nothing."""

import contextlib
import functools
import os
import warnings
from importlib.metadata import entry_points

from atom_core.errors import RefusalError
from atom_core.hosting import exits, progress, quick_start, releases
from atom_core.settings import Settings
from atom_sglang import compat, installation
from atom_sglang.log import logger
from atom_sglang.names import NAME, SERVING

PLATFORM = "atom_sglang.platform:AtomCpuPlatform"
_ABOUT_GPUS = "Only CUDA, .* support|Triton is not supported on current platform"


@functools.cache
def platform() -> str | None:
    """ATOM's platform, on a machine that has no accelerator."""
    try:
        if Settings.from_environment().disable_sglang_plugin:
            return None
        progress.apply_own_level()
        releases.SGLANG.require_oldest()
        if other := _other_platform():
            if not _wanted_on_gpu():
                logger.warning("ATOM is leaving SGLang as it is, because its %s platform is available.", other)
            return None
    except Exception as error:
        logger.error("ATOM is not serving: %s", error)
        return None
    installation.offer_models()
    warnings.filterwarnings("ignore", _ABOUT_GPUS, module=r"sglang\.")
    return PLATFORM


def _wanted_on_gpu() -> bool:
    import torch

    settings = Settings.from_environment()
    return settings.gpu and not settings.disable_sglang_plugin and torch.cuda.is_available()


def register() -> None:
    """SGLang swallows whatever this raises, so the platform calls `install` again where an error is fatal."""
    from sglang.srt.platforms import current_platform

    if f"{type(current_platform).__module__}:{type(current_platform).__name__}" == PLATFORM:
        _end_command_plainly()
        if compat.is_command():
            quick_start.defer_collections()
        with contextlib.suppress(RefusalError):
            installation.install()
    elif _wanted_on_gpu() and releases.SGLANG.is_newer:
        releases.SGLANG.warn_of_newer_on_gpu(logger)
    elif _wanted_on_gpu():
        from atom_sglang import gpu, patches

        _end_command_plainly()
        releases.SGLANG.require_oldest()
        patches.offer_arguments(gpu.resolve_arguments)
        if SERVING in os.environ:
            installation.install(on_gpu=True)


def _end_command_plainly() -> None:
    """Only for SGLang's own commands. A program that makes an `Engine` keeps its tracebacks."""
    if compat.is_command():
        exits.print_refusals_plainly()


def _other_platform() -> str | None:
    import torch

    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return "cpu"
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        return str(accelerator.type)
    if os.environ.get("SGLANG_PLATFORM") == NAME:
        return None
    for entry in entry_points(group="sglang.srt.platforms"):
        try:
            if entry.module != __name__ and entry.load()() is not None:
                return entry.name
        except Exception:
            logger.debug("The %s platform failed to probe, which SGLang also takes to mean absent.", entry.name)
    return None
