"""The options that SGLang offers and ATOM does not. Each is refused by name, before any weight is read."""

from typing import Any, NamedTuple

from atom_core.errors import UnsupportedError
from atom_core.runtime.cache import FP8_CACHE_NAMES
from atom_sglang import compat
from atom_sglang.names import NAME


class Feature(NamedTuple):
    """Something that ATOM lacks, what to do instead, and SGLang's names for the ways to ask for it."""

    description: str
    remedy: str
    names: tuple[str, ...]

    def refusal(self, asked_by: str) -> str:
        """The message for one who asked through the option, field or call `asked_by`."""
        return f"ATOM does not support {self.description} ({asked_by}). {self.remedy}"


LEAVE_OUT = "Leave it out."
USE_SGLANG_ALONE = "For that, run SGLang's own model with ATOM_DISABLE_SGLANG_PLUGIN=1."
_USE_TP = "Divide the model with --tp-size, --attn-dp-size and --ep-size."

# Refused when they are set at all.
_FEATURES = (
    Feature("loading adapters beside a step", LEAVE_OUT, ("enable_lora_overlap_loading",)),
    Feature(
        "SGLang's quantization",
        "Leave it out: a quantized checkpoint needs no option, and ATOM_QUANTIZE quantizes on load.",
        ("quantization", "modelopt_quant", "quantize_and_serve", "quantization_param_path"),
    ),
    Feature(
        "other ways to read a checkpoint",
        "Give a plain folder of safetensors files.",
        ("custom_weight_loader", "decrypted_config_file", "modelopt_checkpoint_restore_path"),
    ),
    Feature(
        "offloading",
        LEAVE_OUT,
        (
            "cpu_offload_gb",
            "enable_memory_saver",
            "enable_paged_experts",
            "paged_experts_enable_disk",
            "kt_weight_path",
            "engram_config",
        ),
    ),
    Feature(
        "cache tiers",
        "Leave it out, and size the one cache with --max-total-tokens.",
        (
            "enable_hierarchical_cache",
            "enable_lmcache",
            "enable_flexkv",
            "enable_hisparse",
            "enable_hi_engram",
            "enable_unified_cache_external_linker",
        ),
    ),
    Feature(
        "other cache layouts",
        LEAVE_OUT,
        (
            "enable_unified_memory",
            "enable_page_major_kv_layout",
            "prefill_only_disable_kv_cache",
            "cp_kv_layout",
            "indexer_kv_cache_dtype",
            "enable_int8_mamba_checkpoint",
            "enable_linear_replayssm",
        ),
    ),
    Feature(
        "SGLang's own kernels",
        LEAVE_OUT,
        (
            "enable_fp4_indexer",
            "enable_dsa_fp4_indexer",
            "enable_flashindexer",
            "enable_flashmla_prefill_token_packing",
            "moe_ascend_ops_config",
        ),
    ),
    Feature(
        "batch-invariant kernels",
        "Leave it out: a request's seed is honoured without it.",
        ("enable_deterministic_inference", "rl_on_policy_target"),
    ),
    Feature("compilation", LEAVE_OUT, ("enable_torch_compile",)),
    Feature("saving a process or its graphs", LEAVE_OUT, ("cuda_graph_persistence", "checkpoint_prepare_on_startup")),
    Feature(
        "overlapping batches", LEAVE_OUT, ("enable_two_batch_overlap", "enable_single_batch_overlap", "enable_pdmux")
    ),
    Feature("diffusion language models", USE_SGLANG_ALONE, ("dllm_algorithm",)),
    Feature(
        "looping over layers",
        USE_SGLANG_ALONE,
        ("training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache"),
    ),
    Feature("moving experts", LEAVE_OUT, ("enable_eplb", "ep_num_redundant_experts", "elastic_ep_backend")),
    Feature(
        "other ways to divide layers",
        _USE_TP,
        (
            "moe_dense_tp_size",
            "shared_experts_tp_size",
            "shared_experts_dwdp_size",
            "dense_dwdp_size",
            "enable_dp_lm_head",
            "enable_prefill_cp",
            "enable_layernorm_sp",
        ),
    ),
    Feature("a separate server for the image encoder", LEAVE_OUT, ("encoder_only", "language_only")),
    Feature("the gRPC server, whose requests it cannot check", "Use HTTP.", ("grpc_mode", "smg_grpc_mode")),
    Feature("watermarking", LEAVE_OUT, ("enable_watermark",)),
    Feature("multi-item scoring", "Leave it out: /v1/score works without it.", ("enable_mis",)),
    Feature(
        "auxiliary outputs",
        LEAVE_OUT,
        (
            "enable_return_routed_experts",
            "enable_return_indexer_topk",
            "enable_return_aux_hidden_states",
            "aux_hidden_state_capture",
            "enable_prefill_weight_versions",
        ),
    ),
)
# Refused with any other value than these. None means that it was left out.
_CHOICES: dict[str, tuple[object, ...]] = {
    "device": (None, "cpu", "cuda"),
    "load_format": ("auto", "safetensors", "dummy"),
    "model_impl": ("auto", "sglang", "transformers"),
    "attention_backend": (None, NAME),
    "prefill_attention_backend": (None, NAME),
    "decode_attention_backend": (None, NAME),
    "sampling_backend": (None, NAME, "pytorch"),
    "mamba_ssm_dtype": (None, "float32"),
    "disaggregation_mode": ("null",),
    "weight_cache_mode": ("off",),
    "offload_group_size": (-1, 0),
    **dict.fromkeys(("pp_size", "attn_cp_size", "dcp_size", "moe_dp_size", "dwdp_size", "lm_head_vp_size"), (1,)),
    "moe_a2a_backend": (None, "none"),
}
_CACHE_DTYPES = {"bf16": "bfloat16"}


def value_of(holder: Any, name: str) -> Any:
    """A refused option or field. If SGLang renamed it, its new name would go unrefused, so that is an error."""
    try:
        return getattr(holder, name)
    except AttributeError:
        raise RuntimeError(
            f"ATOM cannot check {name}, which this SGLang lacks. Install a version that `atom doctor` accepts."
        ) from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check(args: Any) -> None:
    """Refuse all that is unsupported in SGLang's arguments at once."""
    from sglang.srt.environ import envs

    refused = [
        feature.refusal(_flag(name))
        for feature in _FEATURES
        for name in compat.present(*feature.names)
        if value_of(args, name)
    ]
    for name in compat.present(*_CHOICES):
        if (value := value_of(args, name)) not in _CHOICES[name]:
            allowed = " or ".join(str(choice) for choice in _CHOICES[name] if choice is not None)
            refused.append(f"ATOM does not support {_flag(name)} {value}. Leave it out, or give {allowed}.")
    if compat.replicas(args) > 1:
        refused.append("ATOM does not support whole replicas (--dp-size). Use --attn-dp-size.")
    if envs.SGLANG_RUST_SERVER.get():
        refused.append("ATOM cannot check the requests of SGLang's Rust server. Unset SGLANG_RUST_SERVER.")
    if refused:
        raise UnsupportedError("\n".join(refused))


def check_model(args: Any, model_config: Any) -> None:
    """Refuse options that do not suit this model."""
    if model_config.atom_has_state and args.page_size != 1 and not args.disable_radix_cache:
        raise UnsupportedError(
            "With recurrent layers, ATOM supports the radix cache only at --page-size 1. "
            "Give that, or --disable-radix-cache."
        )
    if args.page_size % model_config.atom_page_unit:
        raise UnsupportedError(
            f"ATOM needs a multiple of {model_config.atom_page_unit} as this model's --page-size. Leave it out."
        )
    dtype = str(model_config.dtype).removeprefix("torch.")
    if _CACHE_DTYPES.get(args.kv_cache_dtype, args.kv_cache_dtype) not in ("auto", dtype, *FP8_CACHE_NAMES):
        raise UnsupportedError(
            f"ATOM does not support the cache dtype {args.kv_cache_dtype} for a {dtype} model. "
            "Leave out --kv-cache-dtype, or give fp8_e4m3."
        )
