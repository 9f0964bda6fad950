"""The entry points. Programs that merely look at vLLM's plugins call these too, so they import and select little."""

import functools
import importlib
import os
import sys
from importlib.metadata import entry_points

from atom_core import registry
from atom_core.hosting import exits, progress, quick_start, releases
from atom_core.settings import Settings
from atom_vllm.compat import is_command
from atom_vllm.log import forward_core_logs, logger
from atom_vllm.names import model_class_name

PLATFORM = "atom_vllm.platform.AtomCpuPlatform"
# Each logger's warning about what ATOM never uses on a CPU.
_IRRELEVANT = {
    "torch._library.triton": "Triton not available",
    "torch.utils.cpp_extension": "No CUDA runtime is found",
    "torch.utils.flop_counter": "triton not found",
    "vllm.config.vllm": "Inductor compilation was disabled",
    "vllm.model_executor.layers.fused_moe.config": "Failed to import Triton kernels",
}


@functools.cache
def platform() -> str | None:
    """ATOM's platform, on a machine that has no accelerator."""
    try:
        if Settings.from_environment().disable_vllm_plugin:
            return None
        progress.apply_own_level()
        if accelerator := _other_platform():
            if not (Settings.from_environment().gpu and accelerator in ("cuda", "rocm")):
                logger.info("ATOM is leaving vLLM as it is, because its %s platform is available.", accelerator)
            return None
        releases.VLLM.require_oldest()
    except Exception as error:
        # vLLM would swallow this and carry on without a word.
        logger.error("ATOM is not serving: %s", error)
        return None
    if is_command():
        _hasten_command()
    return PLATFORM


def _hasten_command() -> None:
    """A program that makes an `LLM` keeps its collector and its warnings."""
    for name, beginning in _IRRELEVANT.items():
        progress.drop_messages(name, beginning)
    quick_start.defer_collections()
    if "--omni" not in sys.argv:
        # A forked engine has the front end's imports. vLLM still spawns where it finds that forking is not safe.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")


def register() -> None:
    """Put ATOM's models in place, if its platform is the active one."""
    from vllm.platforms import current_platform

    active = f"{type(current_platform).__module__}.{type(current_platform).__name__}"
    if active != PLATFORM and current_platform.is_cuda_alike() and _wanted_on_gpu():
        _register_on_gpu(type(current_platform))
        return
    if active != PLATFORM:
        _explain_absence(active, has_platform=not current_platform.is_unspecified())
        return

    from vllm import ModelRegistry

    from atom_vllm import patches

    forward_core_logs()
    exits.print_refusals_plainly()
    patches.apply_to_config()
    for row in registry.architectures().values():
        ModelRegistry.register_model(row.name, f"atom_vllm.translation.model:{model_class_name(row)}")
    for name in registry.head_names():  # vLLM only inspects these. A head is built as a part of its model.
        ModelRegistry.register_model(name, "atom_vllm.translation.model:AtomModel")
    # vLLM's other caches of classes and model info are keyed by the registered entry, so they cannot go stale.
    if loader_utils := sys.modules.get("vllm.model_executor.model_loader.utils"):
        loader_utils._MODEL_ARCH_BY_HASH.clear()


def _register_on_gpu(platform: type) -> None:
    from atom_vllm import patches

    releases.VLLM.require_oldest()
    if releases.VLLM.is_newer:
        releases.VLLM.warn_of_newer_on_gpu(logger)
        return
    forward_core_logs()
    importlib.import_module("atom_vllm.installation")  # which registers the loader
    patches.apply_on_gpu(platform)


def _wanted_on_gpu() -> bool:
    settings = Settings.from_environment()
    return settings.gpu and not settings.disable_vllm_plugin


def _explain_absence(active: str, has_platform: bool) -> None:
    if has_platform:
        if platform() is not None:
            logger.warning("ATOM is not serving: vLLM was told to use %s. Is VLLM_TARGET_DEVICE set?", active)
    # With no platform at all vLLM cannot start either, so stop here, with the real cause.
    elif not Settings.from_environment().disable_vllm_plugin:
        exits.print_refusals_plainly()
        releases.VLLM.require_oldest()


def _other_platform() -> str | None:
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    probes = {name: probe for name, probe in builtin_platform_plugins.items() if name != "cpu"}
    for entry in entry_points(group="vllm.platform_plugins"):
        if entry.module != __name__ and (envs.VLLM_PLUGINS is None or entry.name in envs.VLLM_PLUGINS):
            probes[entry.name] = lambda entry=entry: entry.load()()
    for name, probe in probes.items():
        try:
            if probe() is not None:
                return str(name)
        except Exception:
            logger.debug("The %s platform failed to probe, which vLLM also takes to mean absent.", name, exc_info=True)
    return None
