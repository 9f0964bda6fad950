"""The entry points. They select nothing: any program that imports omni calls them."""

from importlib.metadata import version
from importlib.util import find_spec

from packaging.specifiers import SpecifierSet

from atom_core.settings import Settings
from atom_omni.log import logger
from atom_vllm import plugin as vllm_plugin

PLATFORM = "atom_omni.platform.AtomOmniPlatform"
SUPPORTED = SpecifierSet(">=0.30.0,<0.31")


def _wanted() -> bool:
    if Settings.from_environment().disable_omni_plugin:
        return False
    if not SUPPORTED.contains(version("vllm-omni"), prereleases=True):
        raise RuntimeError(
            f"atom-omni supports vllm-omni {SUPPORTED}, but {version('vllm-omni')} is installed. "
            "Install a supported version, or set ATOM_DISABLE_OMNI_PLUGIN=1."
        )
    return True


def platform() -> str | None:
    """ATOM's platform, where atom-vllm supplies vLLM's."""
    try:
        return PLATFORM if _wanted() and vllm_plugin.platform() else None
    except Exception as error:
        # Omni would swallow this and carry on without a word.
        logger.error("ATOM is not serving: %s", error)
        return None


def register() -> None:
    """Apply the patches for the active platform, if ATOM has a part in it."""
    from vllm_omni.platforms import current_omni_platform

    from atom_omni import patches

    if platform():
        patches.apply()
    elif current_omni_platform.is_npu() and find_spec("vllm_ascend") and _wanted():
        patches.apply_on_npu(type(current_omni_platform))
    elif Settings.from_environment().gpu and current_omni_platform.is_cuda_alike() and _wanted():
        patches.apply_on_gpu(type(current_omni_platform))
