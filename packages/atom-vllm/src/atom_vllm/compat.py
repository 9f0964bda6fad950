"""Everything that differs between the supported versions of vLLM."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from packaging.version import Version

if TYPE_CHECKING:
    from atom_core.runtime.cache import CacheSpec

_OLDEST, _NEWEST = (0, 30), (0, 35)


def _installed() -> tuple[int, ...]:
    return Version(version("vllm")).release[:2]


def check_version() -> None:
    if not _OLDEST <= _installed() <= _NEWEST:
        raise RuntimeError(
            f"atom-vllm supports vLLM 0.{_OLDEST[1]}.0 to 0.{_NEWEST[1]}.x, but {version('vllm')} is installed. "
            "Install a supported version, or set ATOM_DISABLE_VLLM_PLUGIN=1."
        )


def speculates_by_ngram() -> bool:
    """Older versions would switch to their V1 model runner for it."""
    return _installed() >= (0, 35)


def describe_cache(spec: "CacheSpec", block_size: int, page_bytes: int | None) -> Any:
    """A layer's cache in vLLM's terms: a spec up to 0.34, then a spec together with its manager."""
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import single_type_kv_cache_manager as managers

    shape = {
        "block_size": block_size,
        "num_kv_heads": spec.heads,
        "head_size": spec.widths[0],
        "head_size_v": sum(spec.widths[1:]),
        "dtype": spec.dtype,
        "tokens_per_state": spec.tokens_per_row,
        "page_size_padded": page_bytes,
    }
    window, latent = (
        {"sliding_window": spec.window} if spec.window else {},
        spec.kind == "latent" and not page_bytes and not spec.window,
    )
    if _installed() < (0, 35):
        kv_spec = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        return (specs.MLAAttentionSpec if latent else kv_spec)(**shape, **window)
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    return manager.layer_config((specs.MLAAttentionSpec if latent else specs.AttentionSpec)(**shape), **window)


def chosen_memory_fraction(cache_config: Any) -> float | None:
    """--gpu-memory-utilization, if the user gave it. Older versions fill in a default, which is meant for a GPU."""
    fraction: float | None = cache_config.gpu_memory_utilization
    return None if fraction == type(cache_config)().gpu_memory_utilization else fraction


def option(config: Any, path: str) -> Any:
    """The value at a dotted path of vLLM's config, or None in a version that lacks it."""
    for name in path.split("."):
        config = getattr(config, name, None)
    return config
