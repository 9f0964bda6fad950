"""What vLLM offers and ATOM does not. Each is refused by name, with a remedy, before any weight is read."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm import envs
from vllm.config.multimodal import VideoDummyOptions
from vllm.engine.arg_utils import EngineArgs

from atom_core.errors import IncompatibleHostError, UnsupportedError
from atom_core.hosting import releases
from atom_core.hosting.refusals import (
    cache_dtype_refusal,
    flags,
    refuse_all,
    refuse_unclassified,
    unknown_speculation,
    unsupported,
)
from atom_core.runtime.state import MAX_VERIFIED_TOKENS
from atom_vllm import compat
from atom_vllm.connectors import config as connectors
from atom_vllm.guards import options
from atom_vllm.log import logger

_NO_DECODE_CONTEXT = unsupported("--decode-context-parallel-size above 1", "Use --tensor-parallel-size alone.")
_DRAFT_OPTIONS = ("model", "revision", "draft_tensor_parallel_size")
_SPECULATION = {
    "mtp": (),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "eagle3": _DRAFT_OPTIONS,
    "draft_model": _DRAFT_OPTIONS,
}


def check_arguments(arguments: Any) -> None:
    """Before vLLM builds its config, where it would refuse some of these in words of its own."""
    given = options.given(arguments)
    refuse_unclassified(given, options.CLASSIFIED)
    refuse_all(list(_of_arguments(arguments, given)), separator=" ")
    if without_effect := [name for name in given if name in options.WITHOUT_EFFECT]:
        logger.info("These options have no effect on ATOM's kernels and loader: %s", flags(without_effect))


def _of_arguments(arguments: Any, given: list[str]) -> Iterator[str]:
    switched_on = {name for name in given if getattr(arguments, name)}
    if arguments.quantization:  # from which vLLM derives this, and which `check` judges
        switched_on.discard("quantization_config")
    for feature in options.FEATURES:
        if switched_on.intersection(feature.names):
            yield feature.refusal(flags(feature.names))
    if arguments.decode_context_parallel_size > 1:
        yield _NO_DECODE_CONTEXT
    if envs.VLLM_USE_RUST_FRONTEND is not False:
        yield unsupported("the Rust server, whose requests would bypass ATOM's checks", "Unset VLLM_USE_RUST_FRONTEND.")
    if releases.VLLM.is_newer and arguments.data_parallel_backend == "ray":
        yield unsupported("DP through Ray on a release that it must check at start", "Use --data-parallel-backend mp.")


def check(vllm_config: Any) -> None:
    """The whole config, however it was made."""
    refuse_all(list(_of_config(vllm_config)), separator=" ")


def _of_config(vllm_config: Any) -> Iterator[str]:
    for feature in options.FEATURES:
        if _is_on(feature, vllm_config):
            yield feature.refusal(flags(feature.names))
    yield from connectors.refusals(vllm_config)
    model = vllm_config.model_config
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        yield _NO_DECODE_CONTEXT
    if parallel.prefill_context_parallel_size > 1 and not model.use_mla:
        yield unsupported(
            "--prefill-context-parallel-size for a model without MLA, which vLLM cannot split",
            "Use --tensor-parallel-size.",
        )
    if vllm_config.lora_config and parallel.prefill_context_parallel_size > 1:
        yield unsupported("LoRA with --prefill-context-parallel-size", "Use --tensor-parallel-size.")
    if model.model_impl not in ("auto", "vllm"):
        yield unsupported(f"--model-impl {model.model_impl}", options.LEAVE_OUT)
    if model.quantization and not getattr(model.hf_config, "quantization_config", None):
        yield unsupported(
            f"--quantization {model.quantization}, since the checkpoint itself gives the weight format",
            "To quantize while loading, set ATOM_QUANTIZE.",
        )
    cache_dtype = vllm_config.cache_config.cache_dtype
    if refusal := cache_dtype_refusal(cache_dtype, model.dtype, "Use --kv-cache-dtype auto or fp8."):
        yield refusal
    dtype_name = str(model.dtype).removeprefix("torch.")
    if compat.option(vllm_config, "lora_config.lora_dtype") not in (None, "auto", dtype_name, model.dtype):
        yield unsupported("another --lora-dtype than the model's", options.LEAVE_OUT)
    if compat.option(vllm_config, "use_v2_model_runner") is False:
        yield unsupported(
            "vLLM's V1 model runner", "Unset VLLM_USE_V2_MODEL_RUNNER, or drop the feature that needs it."
        )


def _is_on(feature: options.EngineFeature, vllm_config: Any) -> bool:
    is_offered = any(name in EngineArgs.__dataclass_fields__ for name in feature.names)
    if is_offered and feature.paths and not any(compat.has(vllm_config, path) for path in feature.paths):
        raise IncompatibleHostError(f"It lacks the option {feature.paths[0]}, which ATOM must check.")
    return any(compat.option(vllm_config, path) for path in feature.paths)


def check_speculation(given: Mapping[str, Any]) -> None:
    """`given` is the speculative config as the user wrote it."""
    method = given.get("method") or ("draft_model" if given.get("model") else None)
    if method not in _SPECULATION:
        raise unknown_speculation(f"the method {method}" if method else "no method", _SPECULATION)
    if "model" in _SPECULATION[method] and not (given.get("model") and given.get("num_speculative_tokens")):
        raise UnsupportedError(f"ATOM needs a model and num_speculative_tokens to speculate by {method}. Give both.")
    if given.get("draft_tensor_parallel_size", 1) != 1:
        raise UnsupportedError(
            "ATOM does not support a draft_tensor_parallel_size above 1: each rank runs all of a draft."
        )
    if others := sorted(set(given) - {"method", "num_speculative_tokens", *_SPECULATION[method]}):
        raise UnsupportedError(
            f"ATOM does not support speculative decoding with {', '.join(others)}. "
            "Leave that out of --speculative-config."
        )
    if (given.get("num_speculative_tokens") or 0) >= MAX_VERIFIED_TOKENS:
        raise UnsupportedError(
            f"ATOM supports a num_speculative_tokens of at most {MAX_VERIFIED_TOKENS - 1}. Use fewer."
        )


def check_speculation_on_gpu(config: Any) -> None:
    """There vLLM has read the options itself, and verifies with its own sampler."""
    is_plain = config.draft_sample_method == "greedy" and config.rejection_sample_method == "standard"
    if not (config.method == "mtp" and is_plain) or config.parallel_drafting or config.enable_adaptive_verification:
        raise UnsupportedError("On a GPU, ATOM speculates only by mtp, with no options but num_speculative_tokens.")


def restrict_media(multimodal_config: Any) -> None:
    """Have vLLM refuse video, and pass every image's patches along with its request."""
    multimodal_config.limit_per_prompt["video"] = VideoDummyOptions(count=0)
    # With this cache a repeated image comes with no data to check, and a refusal leaves its two halves at odds.
    multimodal_config.mm_processor_cache_gb = 0
