"""What SGLang offers and ATOM does not. Each is refused by name, before any weight is read."""

from collections.abc import Sequence
from typing import Any

from atom_core import registry
from atom_core.errors import UnsupportedError
from atom_sglang.plugin import NAME

# Refused when they are set at all.
_FEATURES = {
    "LoRA": ("enable_lora", "lora_paths"),
    "speculative decoding": ("speculative_algorithm", "speculative_draft_model_path"),
    "pooling models": ("is_embedding",),
    "quantizing on load": ("quantization", "modelopt_quant", "quantize_and_serve", "quantization_param_path"),
    "offloading": ("cpu_offload_gb", "enable_memory_saver", "enable_paged_experts", "kt_weight_path"),
    "cache tiers": ("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv", "enable_hisparse"),
    "other cache layouts": ("enable_unified_memory", "enable_page_major_kv_layout", "prefill_only_disable_kv_cache"),
    "batch-invariant kernels": ("enable_deterministic_inference", "rl_on_policy_target"),
    "compilation": ("enable_torch_compile",),
    "overlapping batches": ("enable_two_batch_overlap", "enable_single_batch_overlap", "enable_pdmux"),
    "diffusion language models": ("dllm_algorithm",),
    "moving experts": ("enable_eplb", "ep_num_redundant_experts", "elastic_ep_backend"),
    "other ways to divide layers": ("moe_dense_tp_size", "shared_experts_tp_size", "enable_dp_lm_head"),
    "watermarking": ("enable_watermark",),
    "multi-item scoring": ("enable_mis",),
    "auxiliary outputs": (
        "enable_return_routed_experts",
        "enable_return_indexer_topk",
        "enable_return_aux_hidden_states",
        "aux_hidden_state_capture",
    ),
}
# Refused with any other value than these.
_CHOICES: dict[str, tuple[object, ...]] = {
    "device": (None, "cpu", "cuda"),
    "load_format": ("auto", "safetensors", "dummy"),
    "model_impl": ("auto", "sglang"),
    "attention_backend": (None, NAME),
    "prefill_attention_backend": (None, NAME),
    "decode_attention_backend": (None, NAME),
    "sampling_backend": (None, NAME, "pytorch"),
    "disaggregation_mode": ("null",),
    "weight_cache_mode": ("off",),
    "offload_group_size": (-1, 0),
    **dict.fromkeys(("pp_size", "attn_cp_size", "dcp_size", "moe_dp_size", "dwdp_size"), (1,)),
    "moe_a2a_backend": ("none",),
}
_CACHE_DTYPES = {"bf16": "bfloat16"}
_REQUEST_FEATURES = ("input_embeds", "video_data", "audio_data", "positional_embed_overrides", "return_sampling_mask")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check(args: Any) -> None:
    refused = [
        f"{feature} ({_flag(name)})"
        for feature, names in _FEATURES.items()
        for name in names
        if getattr(args, name, None)
    ]
    refused += [
        f"{_flag(name)} {value}" for name, allowed in _CHOICES.items() if (value := getattr(args, name)) not in allowed
    ]
    if args.dp_size > 1 and not args.enable_dp_attention:
        refused.append("whole replicas (--dp-size). Use --attn-dp-size")
    if refused:
        raise UnsupportedError(f"ATOM does not support {'; '.join(refused)}.")


def check_architecture(names: Sequence[str]) -> None:
    row = registry.find(names)
    if "sglang" not in row.hosts:
        raise UnsupportedError(f"SGLang cannot allocate the compressed caches of {row.name}. Serve it with atom-vllm.")


def check_model(args: Any, model_config: Any) -> None:
    if model_config.atom_has_state and args.page_size != 1 and not args.disable_radix_cache:
        raise UnsupportedError("With recurrent layers, ATOM supports the radix cache only at --page-size 1.")
    dtype = str(model_config.dtype).removeprefix("torch.")
    if _CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype) not in ("auto", dtype):
        raise UnsupportedError(
            f"ATOM does not support the cache dtype {args.kv_cache_dtype} for a {dtype} model (--kv-cache-dtype)."
        )


def check_request(request: Any, prompt: Sequence[int] | None, vocab_size: int) -> None:
    """SGLang lets these through to the scheduler, where an error ends the server and every other request."""
    for name in _REQUEST_FEATURES:
        if getattr(request, name, None) not in (None, False, []):
            raise ValueError(f"ATOM does not support {name}.")
    if not -(2**63) <= (request.sampling_params.get("sampling_seed") or 0) < 2**63:
        raise ValueError("The seed must fit in 64 bits.")
    for tokens in (prompt, request.sampling_params.get("stop_token_ids")):
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < vocab_size:
                raise ValueError(f"Token id {token} is out of vocabulary.")
    if not 0 <= (getattr(request, "top_logprobs_num", None) or 0) <= vocab_size:
        raise ValueError(f"top_logprobs_num must be from 0 to the vocabulary's size, {vocab_size}.")
