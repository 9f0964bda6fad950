"""What vLLM offers and ATOM does not. Each is refused by name, with a remedy, before any weight is read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm import envs
from vllm.config.multimodal import VideoDummyOptions
from vllm.engine.arg_utils import EngineArgs

from atom_core.errors import IncompatibleHostError, UnsupportedError
from atom_core.hosting import releases
from atom_core.hosting.options import flags, refuse_unclassified
from atom_core.runtime.cache import FP8_CACHE_NAMES
from atom_core.runtime.state import MAX_VERIFIED_TOKENS
from atom_vllm import compat
from atom_vllm.guards import options
from atom_vllm.log import logger

PAUSE = "To pause the engine, sleep at level 0. To get its memory back, stop it."
SEND_TOKENS = "Send text or token ids."
_LEAVE_OUT = "Start without it."
_MAPPED = "Start without it: the weights are mapped from their files."
_CACHE_SIZE = "Size the cache with --kv-cache-memory-bytes."
_NO_DECODE_CONTEXT = "--decode-context-parallel-size above 1. Use --tensor-parallel-size alone."


class _Feature(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    """Of vLLM's EngineArgs, which are also its flags."""
    paths: tuple[str, ...]
    """In vLLM's config, for one that was made without arguments. Releases differ in which they have."""
    remedy: str = _LEAVE_OUT

    def refusal(self) -> str:
        return f"{self.name} ({flags(self.arguments)}). {self.remedy}"

    def is_on(self, vllm_config: Any) -> bool:
        is_offered = any(name in EngineArgs.__dataclass_fields__ for name in self.arguments)
        if is_offered and self.paths and not any(compat.has(vllm_config, path) for path in self.paths):
            raise IncompatibleHostError(f"It lacks the option {self.paths[0]}, which ATOM must check.")
        return any(compat.option(vllm_config, path) for path in self.paths)


def _switch(name: str, path: str, remedy: str = _LEAVE_OUT) -> _Feature:
    """A feature whose argument has the name of its place in the config."""
    return _Feature(name, (path.rpartition(".")[2],), (path,), remedy)


_FEATURES = (
    _Feature("leaving out parts of LoRA adapters", ("lora_target_modules",), ("lora_config.target_modules",)),
    _switch("LoRA adapters for images", "lora_config.default_mm_loras"),
    _switch("LoRA adapters for images", "lora_config.enable_tower_connector_lora"),
    _Feature("KV connectors", ("kv_transfer_config",), ("kv_transfer_config.kv_connector",)),
    _Feature("encoder cache connectors", ("ec_transfer_config",), ("ec_transfer_config.ec_connector",)),
    _Feature("micro-batches", ("enable_dbo", "ubatch_size"), ("parallel_config.use_ubatching",)),
    _Feature(
        "returning routed experts",
        ("enable_return_routed_experts", "aux_output_config"),
        ("model_config.enable_return_routed_experts", "aux_output_config.enabled"),
    ),
    _switch("watermarking", "watermark_config"),
    _switch("weight transfer", "weight_transfer_config", "Start a new engine for each checkpoint."),
    _switch("KV offloading", "cache_config.kv_offloading_size", _CACHE_SIZE),
    _switch("the extensible KV cache", "cache_config.enable_extensible_kv_cache", _CACHE_SIZE),
    _switch("weight offloading", "offload_config.uva.cpu_offload_gb", _MAPPED),
    _switch("weight offloading", "offload_config.prefetch.offload_group_size", _MAPPED),
    _switch("sleep mode", "model_config.enable_sleep_mode", f"{_LEAVE_OUT} {PAUSE}"),
    _switch("prompt embeddings", "model_config.enable_prompt_embeds", f"{_LEAVE_OUT} {SEND_TOKENS}"),
    _switch("image embeddings", "model_config.multimodal_config.enable_mm_embeds", f"{_LEAVE_OUT} Send images."),
    _switch("trace replay", "model_config.enable_trace_replay"),
    _switch("sampling masks", "model_config.return_sampling_mask"),
    _switch("expert load balancing", "parallel_config.enable_eplb"),
    _switch("elastic EP", "parallel_config.enable_elastic_ep"),
    _switch("fault tolerance", "parallel_config.enable_fault_tolerance"),
    _switch("sharded sampling", "parallel_config.enable_batch_sharded_sampling"),
    _switch("holding prefills", "scheduler_config.enable_prefill_hold", f"{_LEAVE_OUT} ATOM paces prompts itself."),
    _switch("checkpoints of the process", "model_config.checkpoint_prepare_on_startup"),
    _switch("dropping the weights' pages", "load_config.release_weight_page_cache", _MAPPED),
    _switch("an 8-bit cache for only some layers", "cache_config.kv_cache_dtype_skip_layers"),
    _switch("replaying recurrent state", "cache_config.use_replayssm"),
    _switch("serving the vision encoder alone", "model_config.multimodal_config.mm_encoder_only"),
    _switch("other model classes", "model_config.model_class_overrides"),
    # For these, vLLM's config does not tell the user's choice from its own.
    _Feature("copying weights from other engines", ("model_share_config",), (), _MAPPED),
    _Feature("weights in object storage", ("model_weights",), (), "Download the checkpoint, and give its folder."),
    _Feature("vLLM's quantizers", ("quantization_config",), (), "To quantize while loading, set ATOM_QUANTIZE."),
    _Feature("binding ranks by GPU", ("numa_bind",), (), f"{_LEAVE_OUT} ATOM keeps each rank to a NUMA node itself."),
    _Feature("prefix hits within a block", ("prefix_match_unit", "enable_mamba_fine_grained_prefix_cache"), ()),
    _Feature("extra checkpoints of recurrent state", ("enable_mamba_shared_prefix_checkpoint",), ()),
    _Feature("diffusion language models", ("diffusion_config",), ()),
    _Feature("Engram tables", ("engram_config",), ()),
)
CLASSIFIED = options.HONOURED | options.WITHOUT_EFFECT | {name for one in _FEATURES for name in one.arguments}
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
    refuse_unclassified(given, CLASSIFIED)
    switched_on = {name for name in given if getattr(arguments, name)}
    if arguments.quantization:  # from which vLLM derives this, and which `check` judges
        switched_on.discard("quantization_config")
    refused = [one.refusal() for one in _FEATURES if switched_on.intersection(one.arguments)]
    if arguments.decode_context_parallel_size > 1:
        refused.append(_NO_DECODE_CONTEXT)
    if envs.VLLM_USE_RUST_FRONTEND is not False:
        refused.append("the Rust server, whose requests would bypass ATOM's checks. Unset VLLM_USE_RUST_FRONTEND.")
    if releases.VLLM.is_newer and arguments.data_parallel_backend == "ray":
        refused.append("DP through Ray on a release that it must check at start. Use --data-parallel-backend mp.")
    _refuse(refused)
    if without_effect := [name for name in given if name in options.WITHOUT_EFFECT]:
        logger.info("These options have no effect on ATOM's kernels and loader: %s", flags(without_effect))


def check(vllm_config: Any) -> None:
    """The whole config, however it was made."""
    model = vllm_config.model_config
    refused = [one.refusal() for one in _FEATURES if one.is_on(vllm_config)]
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        refused.append(_NO_DECODE_CONTEXT)
    if parallel.prefill_context_parallel_size > 1 and not model.use_mla:
        refused.append(
            "--prefill-context-parallel-size for a model without MLA, which vLLM cannot split. "
            "Use --tensor-parallel-size."
        )
    if vllm_config.lora_config and parallel.prefill_context_parallel_size > 1:
        refused.append("LoRA with --prefill-context-parallel-size. Use --tensor-parallel-size.")
    if model.model_impl not in ("auto", "vllm"):
        refused.append(f"--model-impl {model.model_impl}. {_LEAVE_OUT}")
    if model.quantization and not getattr(model.hf_config, "quantization_config", None):
        refused.append(
            f"--quantization {model.quantization}, since the checkpoint itself gives the weight format. "
            "To quantize while loading, set ATOM_QUANTIZE."
        )
    dtype = str(model.dtype).removeprefix("torch.")
    if (cache_dtype := vllm_config.cache_config.cache_dtype) not in ("auto", dtype, *FP8_CACHE_NAMES):
        refused.append(f"the cache dtype {cache_dtype} for a {dtype} model. Use --kv-cache-dtype auto or fp8.")
    if compat.option(vllm_config, "lora_config.lora_dtype") not in (None, "auto", dtype, model.dtype):
        refused.append(f"another --lora-dtype than the model's. {_LEAVE_OUT}")
    if compat.option(vllm_config, "use_v2_model_runner") is False:
        refused.append("vLLM's V1 model runner. Unset VLLM_USE_V2_MODEL_RUNNER, or drop the feature that needs it.")
    _refuse(refused)


def _refuse(refused: list[str]) -> None:
    if refused:
        raise UnsupportedError(" ".join(f"ATOM does not support {what}" for what in refused))


def check_speculation(given: Mapping[str, Any]) -> None:
    """`given` is the speculative config as the user wrote it."""
    method = given.get("method") or ("draft_model" if given.get("model") else None)
    if method not in _SPECULATION:
        named = f"the method {method}" if method else "no method"
        raise UnsupportedError(
            f"ATOM does not support speculative decoding with {named}. Use {', '.join(_SPECULATION)}."
        )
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
