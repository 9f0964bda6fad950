"""Everything that differs between the supported versions of vLLM."""

import functools
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from packaging.version import Version

if TYPE_CHECKING:
    from atom_core.runtime.cache import CacheSpec

_OLDEST = (0, 30)
_NEWEST = (0, 35)
# The first and the last version to have each option or method that not all of them have.
_ONLY_IN = {
    "model_config.enable_return_routed_experts": (_OLDEST, (0, 30)),
    "use_v2_model_runner": (_OLDEST, (0, 33)),
    "aux_output_config.enabled": ((0, 31), _NEWEST),
    "release_kv_cache_memory": ((0, 31), _NEWEST),
    "prompt_token_id_logprobs_dict": ((0, 31), _NEWEST),
    "enable_extensible_kv_cache": ((0, 34), _NEWEST),
    "cache_config.enable_extensible_kv_cache": ((0, 34), _NEWEST),
}


@functools.cache
def _installed() -> tuple[int, ...]:
    return Version(version("vllm")).release[:2]


def check_version() -> None:
    """Raise unless the installed vLLM is a supported one."""
    if not _OLDEST <= Version(version("vllm")).release[:2] <= _NEWEST:
        raise RuntimeError(
            f"atom-vllm supports vLLM 0.{_OLDEST[1]}.0 to 0.{_NEWEST[1]}.x, but {version('vllm')} is installed. "
            "Install a supported version, or set ATOM_DISABLE_VLLM_PLUGIN=1."
        )


def leaves_its_runner_for_ngrams() -> bool:
    """Older versions would switch to their V1 model runner, which alone has their proposer."""
    return _installed() < (0, 35)


def describe_cache(spec: "CacheSpec", block_size: int, page_bytes: int | None) -> Any:
    """A layer's cache in vLLM's terms: a spec up to 0.34, then a spec together with its manager."""
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import single_type_kv_cache_manager as managers

    shape = {
        "block_size": block_size,
        "num_kv_heads": spec.num_kv_heads,
        "head_size": spec.widths[0],
        "head_size_v": sum(spec.widths[1:]),
        "dtype": spec.dtype,
        "tokens_per_state": spec.tokens_per_row,
        "page_size_padded": page_bytes,
    }
    window = {"sliding_window": spec.window} if spec.window else {}
    latent = spec.kind == "latent" and not page_bytes and not spec.window
    if _installed() < (0, 35):
        kv_spec = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        return (specs.MLAAttentionSpec if latent else kv_spec)(**shape, **window)
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    return manager.layer_config((specs.MLAAttentionSpec if latent else specs.AttentionSpec)(**shape), **window)


def chosen_memory_fraction(cache_config: Any) -> float | None:
    """--gpu-memory-utilization, if the user gave it. Older versions fill in a default, which is meant for a GPU."""
    fraction: float | None = cache_config.gpu_memory_utilization
    return None if fraction == type(cache_config)().gpu_memory_utilization else fraction


def lists_logprobs_of_drafts() -> bool:
    """Older versions ignore `logprob_token_ids` in any step that has drafts."""
    return _installed() >= (0, 34)


def bounds_streamed_input() -> bool:
    """Older versions let a prompt that arrives in pieces outgrow the model's length, which ends the engine."""
    return _installed() >= (0, 35)


def listed_prompt_logprobs(runner_output: Any) -> dict[str, Any]:
    """By request, the scores of its `prompt_logprob_token_ids`."""
    return option(runner_output, "prompt_token_id_logprobs_dict") or {}


def has(name: str) -> bool:
    """Whether the installed version should have this option or method."""
    first, last = _ONLY_IN.get(name, (_OLDEST, _NEWEST))
    return first <= _installed() <= last


def option(config: Any, path: str) -> Any:
    """The value at a dotted path. None if a section on the way is off, or this version is known to lack the option."""
    if not has(path):
        return None
    for name in path.split("."):
        if config is None:
            return None
        if not hasattr(config, name):
            raise RuntimeError(
                f"ATOM cannot run in vLLM {version('vllm')}, which lacks the option {path} that ATOM must check. "
                "Install a released version of vLLM, or set ATOM_DISABLE_VLLM_PLUGIN=1."
            )
        config = getattr(config, name)
    return config
