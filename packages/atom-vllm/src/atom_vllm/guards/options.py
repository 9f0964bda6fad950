"""vLLM's engine options, by what they do under ATOM. One that is in no table is refused as unknown."""

import dataclasses
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs

from atom_core.hosting.refusals import SEND_TOKENS, HostFeature, classified

PAUSE = "To pause the engine, sleep at level 0. To get its memory back, stop it."
LEAVE_OUT = "Start without it."
_MAPPED = "Start without it: the weights are mapped from their files."
_CACHE_SIZE = "Size the cache with --kv-cache-memory-bytes."

# vLLM carries these out around the model, or ATOM reads them. `refusals.check` limits the values of some.
_MODEL = """
    model served_model_name revision code_revision hf_token download_dir hf_config_path config_format hf_overrides
    trust_remote_code runner convert model_impl dtype quantization load_format max_model_len disable_sliding_window
    pooler_config additional_config
"""
_TEXT = """
    tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init tokens_only renderer_num_workers io_processor_plugin
    seed generation_config override_generation_config max_logprobs logprobs_mode logits_processors masked_token_ids
    structured_outputs_config reasoning_config reasoning_parser reasoning_parser_plugin stream_interval
    speculative_config spec_method spec_model spec_tokens enable_lora max_loras max_cpu_loras lora_dtype
"""
_IMAGES = """
    language_model_only limit_mm_per_prompt allowed_local_media_path allowed_media_domains interleave_mm_strings
    media_io_kwargs mm_processor_kwargs mm_hasher_algorithm mm_tensor_ipc encoder_cache_size ec_manager_config
    ec_events_config enable_shm_tensor_arena disable_chunked_mm_input
"""
_CACHE = """
    kv_cache_dtype kv_cache_memory_bytes gpu_memory_utilization num_gpu_blocks_override block_size enable_prefix_caching
    prefix_caching_hash_algo prefix_cache_retention_interval disable_hybrid_kv_cache_manager mamba_block_size
    mamba_cache_mode kv_events_config kv_transfer_config max_num_inflight_kv_loads max_async_kv_loads_per_step
"""
_SCHEDULING = """
    max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs max_num_queued_reqs
    max_num_queued_tokens enable_chunked_prefill long_prefill_token_threshold long_prefill_token_threshold_adaptive
    pp_microbatch_min_tokens scheduler_reserve_full_isl prefill_schedule_interval cache_aware_admission_window
    cache_aware_admission_threshold watermark scheduling_policy scheduler_cls performance_mode shutdown_timeout
"""
_RANKS = """
    tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size decode_context_parallel_size
    enable_expert_parallel distributed_executor_backend master_addr master_port nnodes node_rank worker_cls
    worker_extension_cls distributed_timeout_seconds cpu_distributed_timeout_seconds data_parallel_size
    data_parallel_rank data_parallel_start_rank data_parallel_size_local data_parallel_address data_parallel_rpc_port
    data_parallel_coordinator_startup_timeout_seconds data_parallel_hybrid_lb data_parallel_external_lb
    data_parallel_multi_port_external_lb data_parallel_backend dp_sync_interval _api_process_count _api_process_rank
"""
_REPORTS = """
    disable_log_stats enable_log_requests aggregate_engine_logging logging_config log_level profiler_config
    show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces per_request_spec_decode_metrics
    kv_cache_metrics kv_cache_metrics_sample custom_histogram_buckets enable_mfu_metrics enable_mm_processor_stats
    enable_logging_iteration_details watchdog_config fail_on_environ_validation
"""
HONOURED = frozenset(f"{_MODEL} {_TEXT} {_IMAGES} {_CACHE} {_SCHEDULING} {_RANKS} {_REPORTS}".split())

# These change how vLLM's own model computes or loads, and never what it answers.
_KERNELS = """
    enforce_eager compilation_config optimization_level cudagraph_capture_sizes max_cudagraph_capture_size
    cudagraph_metrics attention_config attention_backend kernel_config ir_op_priority moe_backend linear_backend
    sparse_indexer_topk_backend enable_flashinfer_autotune monokernel disable_cascade_attn kv_sharing_fast_prefill
    swa_bounded_replay use_fp64_gumbel async_scheduling async_scheduling_depth mamba_config mamba_backend
    mamba_ssu_algorithm mamba_prefill_backend mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_philox_rounds
    enable_mamba_cache_stochastic_rounding gdn_prefill_backend kda_prefill_backend kda_decode_backend
    max_lora_rank max_expert_lora_rank max_lora_cls_labels fully_sharded_loras lora_split_k_reduction
    specialize_active_lora enable_mixed_moe_lora_format enable_moe_shared_loras enable_lora_embedding_modules
    mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap
    mm_processor_device mm_device_do_normalize mm_processor_cache_gb mm_processor_cache_type
    mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name skip_mm_profiling
"""
_DEVICES = """
    device_ids numa_bind_nodes numa_bind_cpus enable_cumem_allocator mm_ipc_gpu_memory_gb all2all_backend
    all2all_timeout_seconds disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_nccl_comm_suspend
    enable_hc_sp expert_placement_strategy ray_workers_use_nsight enable_layerwise_nvtx_tracing jit_monitor_mode
    jit_monitor_verbose
"""
_LOADING = """
    safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size shuffle_safetensors_files
    model_loader_extra_config ignore_patterns use_tqdm_on_load pt_load_map_location max_parallel_loading_workers
    enable_ep_weight_filter allow_deprecated_quantization
"""
# These only tune something that is refused.
_OF_THE_REFUSED = """
    dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size cp_kv_cache_interleave_size dbo_schedule
    dbo_decode_token_threshold dbo_prefill_token_threshold eplb_config elastic_ep_max_dp_size fault_tolerance_config
    offload_backend cpu_offload_params offload_num_in_group offload_prefetch_step offload_params kv_offloading_backend
    sleep_mode_backend sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names prefill_hold_ttft_weight prefill_hold_max_wait replayssm_buffer_len
    video_pruning_rate video_pruning_method
"""
WITHOUT_EFFECT = frozenset(f"{_KERNELS} {_DEVICES} {_LOADING} {_OF_THE_REFUSED}".split())


@dataclasses.dataclass(frozen=True)
class EngineFeature(HostFeature):
    """Its names are fields of vLLM's EngineArgs, which are also its flags."""

    paths: tuple[str, ...] = ()
    """In vLLM's config, for one that was made without arguments. Releases differ in which they have."""


def _switch(description: str, path: str, remedy: str = LEAVE_OUT) -> EngineFeature:
    """A feature whose argument has the name of its place in the config."""
    return EngineFeature(description, remedy, (path.rpartition(".")[2],), (path,))


FEATURES = (
    EngineFeature(
        "leaving out parts of LoRA adapters", LEAVE_OUT, ("lora_target_modules",), ("lora_config.target_modules",)
    ),
    _switch("LoRA adapters for images", "lora_config.default_mm_loras"),
    _switch("LoRA adapters for images", "lora_config.enable_tower_connector_lora"),
    EngineFeature("encoder cache connectors", LEAVE_OUT, ("ec_transfer_config",), ("ec_transfer_config.ec_connector",)),
    EngineFeature("micro-batches", LEAVE_OUT, ("enable_dbo", "ubatch_size"), ("parallel_config.use_ubatching",)),
    EngineFeature(
        "returning routed experts",
        LEAVE_OUT,
        ("enable_return_routed_experts", "aux_output_config"),
        ("model_config.enable_return_routed_experts", "aux_output_config.enabled"),
    ),
    _switch("watermarking", "watermark_config"),
    _switch("weight transfer", "weight_transfer_config", "Start a new engine for each checkpoint."),
    _switch("KV offloading", "cache_config.kv_offloading_size", _CACHE_SIZE),
    _switch("the extensible KV cache", "cache_config.enable_extensible_kv_cache", _CACHE_SIZE),
    _switch("weight offloading", "offload_config.uva.cpu_offload_gb", _MAPPED),
    _switch("weight offloading", "offload_config.prefetch.offload_group_size", _MAPPED),
    _switch("sleep mode", "model_config.enable_sleep_mode", f"{LEAVE_OUT} {PAUSE}"),
    _switch("prompt embeddings", "model_config.enable_prompt_embeds", f"{LEAVE_OUT} {SEND_TOKENS}"),
    _switch("image embeddings", "model_config.multimodal_config.enable_mm_embeds", f"{LEAVE_OUT} Send images."),
    _switch("trace replay", "model_config.enable_trace_replay"),
    _switch("sampling masks", "model_config.return_sampling_mask"),
    _switch("expert load balancing", "parallel_config.enable_eplb"),
    _switch("elastic EP", "parallel_config.enable_elastic_ep"),
    _switch("fault tolerance", "parallel_config.enable_fault_tolerance"),
    _switch("sharded sampling", "parallel_config.enable_batch_sharded_sampling"),
    _switch("holding prefills", "scheduler_config.enable_prefill_hold", f"{LEAVE_OUT} ATOM paces prompts itself."),
    _switch("checkpoints of the process", "model_config.checkpoint_prepare_on_startup"),
    _switch("dropping the weights' pages", "load_config.release_weight_page_cache", _MAPPED),
    _switch("an 8-bit cache for only some layers", "cache_config.kv_cache_dtype_skip_layers"),
    _switch("replaying recurrent state", "cache_config.use_replayssm"),
    _switch("serving the vision encoder alone", "model_config.multimodal_config.mm_encoder_only"),
    _switch("other model classes", "model_config.model_class_overrides"),
    # For these, vLLM's config does not tell the user's choice from its own.
    EngineFeature("copying weights from other engines", _MAPPED, ("model_share_config",)),
    EngineFeature("weights in object storage", "Download the checkpoint, and give its folder.", ("model_weights",)),
    EngineFeature("vLLM's quantizers", "To quantize while loading, set ATOM_QUANTIZE.", ("quantization_config",)),
    EngineFeature("binding ranks by GPU", f"{LEAVE_OUT} ATOM keeps each rank to a NUMA node itself.", ("numa_bind",)),
    EngineFeature(
        "prefix hits within a block", LEAVE_OUT, ("prefix_match_unit", "enable_mamba_fine_grained_prefix_cache")
    ),
    EngineFeature("extra checkpoints of recurrent state", LEAVE_OUT, ("enable_mamba_shared_prefix_checkpoint",)),
    EngineFeature("diffusion language models", LEAVE_OUT, ("diffusion_config",)),
    EngineFeature("Engram tables", LEAVE_OUT, ("engram_config",)),
)
CLASSIFIED = classified(FEATURES, HONOURED, WITHOUT_EFFECT)


def given(arguments: Any) -> list[str]:
    """The options that the user has set. Those that a subclass adds are its own business."""
    # vLLM fills in some values as it makes the arguments. A folder keeps it from looking for a model on the hub.
    untouched = AsyncEngineArgs(model="/")
    return [
        field.name
        for field in dataclasses.fields(untouched)
        if getattr(arguments, field.name, None) not in (None, "", field.default, getattr(untouched, field.name))
    ]
