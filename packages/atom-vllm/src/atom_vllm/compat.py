"""Where releases of vLLM differ in what ATOM calls. Each function asks what the installed one has."""

import functools
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from atom_core.errors import IncompatibleHostError
from atom_core.hosting import patching

if TYPE_CHECKING:
    from atom_core.runtime.cache import CacheSpec


def is_command() -> bool:
    """Whether this process is vLLM's own command. Some releases choose their platform before they import that."""
    return os.path.basename(sys.argv[0]) == "vllm"


def describe_cache(spec: "CacheSpec", block_size: int, page_bytes: int | None) -> Any:
    """A layer's cache in vLLM's terms: a spec together with its manager, or in older releases a spec alone."""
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
    if not hasattr(managers.FullAttentionManager, "layer_config"):
        kv_spec = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        if spec.kind == "cross":
            return specs.CrossAttentionSpec(**shape)
        return (specs.MLAAttentionSpec if latent else kv_spec)(**shape, **window)
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    if spec.kind == "cross":
        manager = managers.CrossAttentionManager
    return manager.layer_config((specs.MLAAttentionSpec if latent else specs.AttentionSpec)(**shape), **window)


def chosen_memory_fraction(cache_config: Any) -> float | None:
    """--gpu-memory-utilization, if the user gave it. Older versions fill in a default, which is meant for a GPU."""
    fraction: float | None = cache_config.gpu_memory_utilization
    return None if fraction == type(cache_config)().gpu_memory_utilization else fraction


def page_size(cache_group: Any) -> int:
    """Older releases keep it with the group's spec."""
    return int(getattr(cache_group, "kv_cache_spec", cache_group).block_size)


def second_text(pooling_params: Any, num_tokens: int) -> range | None:
    """Where it lies in a pair of texts. Older releases give only its start."""
    bounds = (pooling_params.extra_kwargs or {}).get("compressed_token_type_ids")
    if bounds is None:
        return None
    return range(bounds, num_tokens) if isinstance(bounds, int) else range(*bounds)


@functools.cache
def drops_tokens_after_stop() -> bool:
    """Older releases cut only the text at a stop string, and count and report all the tokens of its step."""
    return patching.exists("vllm.v1.engine.output_processor:OutputProcessor._trim_surplus_tokens")


def bounds_streamed_input() -> bool:
    """Older releases let a prompt that arrives in pieces outgrow the model's length, which ends the engine."""
    return patching.exists("vllm.v1.core.sched.scheduler:Scheduler._emit_dropped_streaming_updates")


def listed_prompt_logprobs(runner_output: Any) -> dict[str, Any]:
    """By request, the scores of its `prompt_logprob_token_ids`."""
    return option(runner_output, "prompt_token_id_logprobs_dict") or {}


def append_output(outputs: Any, output: Any) -> None:
    """Adds an output without logprobs to a step's. Newer releases pack those of all outputs, and look each one up."""
    outputs.outputs.append(output)
    if (packed := getattr(outputs, "packed_logprobs", None)) is not None:
        packed.cu_num_generated_tokens.append(len(packed.logprobs))


def require_methods(stock: type, names: Iterable[str]) -> None:
    """For those that ATOM overrides. If one were renamed, vLLM would go around ATOM's without a word."""
    if missing := [name for name in names if not hasattr(stock, name)]:
        raise IncompatibleHostError(f"Its {stock.__name__} lacks {', '.join(missing)}, which ATOM must override.")


def has(config: Any, path: str) -> bool:
    """Whether this release has the option at a dotted path. A section that is off counts as having it."""
    for name in path.split("."):
        if config is None:
            return True
        if not hasattr(config, name):
            return False
        config = getattr(config, name)
    return True


def option(config: Any, path: str) -> Any:
    """The value at a dotted path. None if a section on the way is off, or this release lacks the option."""
    return functools.reduce(lambda section, name: getattr(section, name, None), path.split("."), config)
