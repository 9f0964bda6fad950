"""What vLLM offers and ATOM does not. Each is refused by name, before any weight is read."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config.multimodal import VideoDummyOptions
from vllm.exceptions import VLLMValidationError

from atom_core.errors import UnsupportedError
from atom_core.runtime.state import MOST_TENTATIVE
from atom_vllm import compat

_FEATURES = {
    "lora_config": "LoRA (--enable-lora)",
    "watermark_config": "watermarking (--watermark-config)",
    "weight_transfer_config": "weight transfer (--weight-transfer-config)",
    "kv_transfer_config.kv_connector": "KV connectors (--kv-transfer-config)",
    "cache_config.kv_offloading_size": "KV offloading (--kv-offloading-size)",
    "cache_config.enable_extensible_kv_cache": "the extensible KV cache (--enable-extensible-kv-cache)",
    "offload_config.uva.cpu_offload_gb": "weight offloading (--cpu-offload-gb)",
    "offload_config.prefetch.offload_group_size": "weight offloading (--offload-group-size)",
    "model_config.enable_prompt_embeds": "prompt embeddings (--enable-prompt-embeds)",
    "model_config.enable_trace_replay": "trace replay (--enable-trace-replay)",
    "model_config.return_sampling_mask": "sampling masks (--return-sampling-mask)",
    "model_config.enable_return_routed_experts": "returning routed experts (--enable-return-routed-experts)",
    "parallel_config.enable_eplb": "expert load balancing (--enable-eplb)",
    "parallel_config.enable_elastic_ep": "elastic EP (--enable-elastic-ep)",
    "parallel_config.enable_fault_tolerance": "fault tolerance (--enable-fault-tolerance)",
    "parallel_config.use_ubatching": "micro-batches (--enable-dbo, --ubatch-size)",
    "aux_output_config.enabled": "auxiliary outputs (--aux-output-config)",
}
_SPECULATION = {"mtp": (), "ngram": ("prompt_lookup_min", "prompt_lookup_max")}
# The sizes of the model runner's tables. Of its 128 stop tokens, some are kept for the model's own.
LONGEST_LISTS = {"logit_bias": 1024, "allowed_token_ids": 1024, "stop_token_ids": 112}


def check(vllm_config: Any) -> None:
    model = vllm_config.model_config
    refused = [name for path, name in _FEATURES.items() if compat.option(vllm_config, path)]
    parallel = vllm_config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        refused.append(f"--decode-context-parallel-size {parallel.decode_context_parallel_size}")
    if parallel.prefill_context_parallel_size > 1 and not model.use_mla:
        refused.append("--prefill-context-parallel-size for a model without MLA, which vLLM cannot split")
    if model.runner_type != "generate":
        refused.append(f"{model.runner_type} models (--runner, --convert)")
    if model.model_impl not in ("auto", "vllm"):
        refused.append(f"--model-impl {model.model_impl}")
    if model.quantization and not compat.option(model.hf_config, "quantization_config"):
        refused.append(f"--quantization {model.quantization}, since the checkpoint itself gives the weight format")
    dtype = str(model.dtype).removeprefix("torch.")
    if vllm_config.cache_config.cache_dtype not in ("auto", dtype):
        refused.append(f"the cache dtype {vllm_config.cache_config.cache_dtype} for a {dtype} model (--kv-cache-dtype)")
    if compat.option(vllm_config, "use_v2_model_runner") is False:
        refused.append("vLLM's V1 model runner (VLLM_USE_V2_MODEL_RUNNER=0, or a feature that needs it)")
    if refused:
        raise UnsupportedError(f"ATOM does not support {'; '.join(refused)}.")


def check_speculation(options: Mapping[str, Any]) -> None:
    """`options` are as the user gave them."""
    method = options.get("method")
    if method not in _SPECULATION:
        named = f"the method {method}" if method else "a draft model, or no method"
        raise UnsupportedError(f"ATOM does not support speculative decoding with {named}. Use mtp or ngram.")
    if method == "ngram" and not compat.speculates_by_ngram():
        raise UnsupportedError("ATOM supports speculative decoding with ngram only from vLLM 0.35.")
    if others := sorted(set(options) - {"method", "num_speculative_tokens", *_SPECULATION[method]}):
        raise UnsupportedError(f"ATOM does not support speculative decoding with {', '.join(others)}.")
    if (options.get("num_speculative_tokens") or 0) >= MOST_TENTATIVE:
        raise UnsupportedError(f"ATOM supports a num_speculative_tokens of at most {MOST_TENTATIVE - 1}.")


def forbid_video(multimodal_config: Any) -> None:
    """vLLM then refuses each request that has one."""
    multimodal_config.limit_per_prompt["video"] = VideoDummyOptions(count=0)


def check_request(prompt: Sequence[int], params: Any, vocab_size: int) -> None:
    """vLLM lets these through to the model runner, where an error ends the engine and every other request."""
    for name, longest in LONGEST_LISTS.items():
        if len(getattr(params, name) or ()) > longest and (name != "stop_token_ids" or params.min_tokens):
            raise VLLMValidationError(f"{name} takes at most {longest} entries.", parameter=name)
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise VLLMValidationError("seed must fit in 64 bits.", parameter="seed")
    for token in (min(prompt, default=0), max(prompt, default=0)):
        if not 0 <= token < vocab_size:
            raise VLLMValidationError(f"Token id {token} is out of vocabulary.", parameter="prompt")
