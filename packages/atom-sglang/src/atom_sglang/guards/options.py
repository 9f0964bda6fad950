"""Every option of the tested releases of SGLang, as one that holds under ATOM or one that is refused.

An option that is in no table is refused too, once a user sets it. So a new or a renamed one is never ignored.
"""

from atom_core.hosting.refusals import HostFeature, classified
from atom_sglang.names import NAME


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


LEAVE_OUT = "Leave it out."

HONOURED = (
    # The model, its cache and its ranks.
    *_names("""
        attn_dp_size base_gpu_id context_length custom_sigquit_handler disable_normalize_embedding dist_init_addr
        dist_timeout download_dir dp_size dtype enable_dp_attention ep_size gc_freeze_on_idle_secs gc_threshold
        gc_warning_threshold_secs gpu_id_step is_embedding json_model_override_args kv_cache_dtype
        language_model_only load_balance_method model_path nccl_port nnodes node_rank numa_node random_seed revision
        sleep_on_idle soft_watchdog_timeout tp_size trust_remote_code watchdog_timeout
    """),
    # LoRA and speculation. Of the first, the sizes and kernels of SGLang's pool on the device bind nothing.
    *_names("""
        device_lora_eviction_policy enable_lora lora_backend lora_drain_wait_threshold lora_eviction_policy
        lora_paths lora_strict_loading lora_target_modules max_device_loras max_host_loras max_loaded_loras
        max_lora_chunk_size max_lora_rank max_loras_per_batch speculative_adaptive speculative_algorithm
        speculative_draft_model_path speculative_draft_model_revision speculative_ngram_max_trie_depth
        speculative_num_draft_tokens speculative_num_steps
    """),
    # These ask for what ATOM does anyway.
    *_names("""
        disable_aiter_allreduce_fusion_in_decode disable_aiter_allreduce_fusion_in_prefill
        disable_chunked_prefix_cache disable_flashinfer_autotune disable_flashinfer_cutlass_moe_fp4_allgather
        disable_shared_experts_fusion enable_fp32_lm_head enforce_disable_flashinfer_allreduce_fusion
    """),
    # SGLang's graphs for decoding and its all-reduce, which a GPU uses.
    *_names("""
        cuda_graph_backend_decode cuda_graph_bs_decode cuda_graph_config cuda_graph_max_bs_decode debug_cuda_graph
        disable_cuda_graph disable_cuda_graph_padding disable_custom_all_reduce disable_decode_cuda_graph
        disable_prefill_cuda_graph enable_cudagraph_gc enable_nccl_nvls enable_p2p_check enable_profile_cuda_graph
        pre_warm_nccl
    """),
    # SGLang's scheduler and radix cache.
    *_names("""
        abort_on_priority_when_disabled chunked_prefill_size default_priority_value disable_hybrid_swa_memory
        disable_mamba_decode_tracking disable_overlap_schedule disable_priority_preemption disable_radix_cache
        enable_mixed_chunk enable_prefill_delayer enable_priority_scheduling enable_session_radix_cache
        enable_uniboost_gamma_ada hybrid_cache_checkpoints_level mamba_full_memory_ratio mamba_max_states_per_path
        max_mamba_cache_size max_prefill_tokens max_queued_requests max_running_requests max_running_requests_cap
        max_total_tokens mem_fraction_static min_free_slots_delay num_continuous_decode_steps page_size
        prefill_decode_interval prefill_decode_interval_min_bs prefill_delayer_fill_ratio
        prefill_delayer_forward_passes_buckets prefill_delayer_kv_high_watermark prefill_delayer_max_delay_ms
        prefill_delayer_max_delay_passes prefill_delayer_mode prefill_delayer_queue_min_ratio
        prefill_delayer_stall_ticks prefill_delayer_token_usage_low_watermark prefill_delayer_ttft_ticks
        prefill_delayer_wait_seconds_buckets prefill_max_requests priority_scheduling_preemption_threshold
        radix_eviction_policy radix_eviction_policy_config retraction_policy schedule_conservativeness
        schedule_low_priority_values_first schedule_policy scheduler_recv_interval shortest_prefill_aging_factor
        swa_full_tokens_ratio uniboost_gamma
    """),
    # A prompt cache on disk.
    *_names("""
        enable_hierarchical_cache hicache_storage_backend_extra_config hicache_storage_prefetch_retry_max_attempts
        hicache_storage_prefetch_retry_poll_interval
    """),
    # Separate prefill and decode.
    *_names("""
        disaggregation_bootstrap_port disaggregation_decode_extra_slots disaggregation_decode_first_token_stream
        disaggregation_decode_polling_interval disaggregation_ib_device
    """),
    # SGLang's server, tokenizers, grammars and image processors.
    *_names("""
        admin_api_key allow_auto_truncate allow_local_media_files allow_private_media_hosts
        allowed_local_media_paths allowed_media_domains api_key batch_notify_size chat_template completion_template
        constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
        constrained_json_whitespace_pattern default_chat_template_kwargs detokenizer_worker_num
        disable_fast_image_processor disable_outlines_disk_cache disable_tokenizer_batch_decode
        dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout enable_broadcast_mm_inputs_process
        enable_cache_report enable_custom_logit_processor enable_dynamic_batch_tokenizer enable_http2
        enable_http_worker_reuseport enable_multimodal enable_response_store enable_return_hidden_states
        enable_ssl_refresh enable_streaming_session enable_strict_thinking enable_tokenizer_batch_encode
        fastapi_root_path file_storage_path grammar_backend hf_chat_template_name host
        http2_initial_connection_window_size http2_max_concurrent_streams image_processor_backend
        incremental_streaming_output limit_mm_data_per_request media_url_max_file_size_mb media_url_timeout
        mm_feature_transport mm_io_worker_num mm_preprocess_cache_size_mb mm_process_config mm_processor_worker_num
        port preferred_sampling_params reasoning_parser return_hidden_states_mode return_input_ids return_output_ids
        sampling_defaults served_model_name skip_server_warmup skip_tokenizer_init ssl_ca_certs ssl_certfile
        ssl_keyfile ssl_keyfile_password stream_interval stream_response_default_include_usage strip_thinking_cache
        tokenizer_backend tokenizer_mode tokenizer_path tokenizer_worker_num tool_call_parser tool_server
        trust_request_chat_template warmups weight_version
    """),
    # SGLang's logs, metrics and traces.
    *_names("""
        bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token crash_dump_folder
        decode_log_interval enable_forward_pass_metrics enable_metrics enable_metrics_for_all_schedulers
        enable_mfu_metrics enable_request_time_stats_logging enable_trace export_metrics_to_file
        export_metrics_to_file_dir extra_metric_labels forward_pass_metrics_ipc_name forward_pass_metrics_worker_id
        generation_tokens_buckets kv_events_config load_publish_endpoint load_snapshot_publish_interval log_level
        log_level_http log_requests log_requests_format log_requests_level log_requests_target
        log_schedule_decisions otlp_service_name otlp_traces_endpoint prompt_tokens_buckets show_time_cost
        stat_loggers tokenizer_metrics_allowed_custom_labels tokenizer_metrics_custom_labels_header trace_modules
        uvicorn_access_log_exclude_prefixes
    """),
)

# Refused with any other value than these or their default.
CHOICES: dict[str, tuple[object, ...]] = {
    "device": ("cpu", "cuda"),
    "load_format": ("auto", "safetensors", "dummy"),
    "model_impl": ("auto", "sglang", "transformers"),
    "model_config_parser": ("auto", "hf"),
    "attention_backend": (NAME,),
    "prefill_attention_backend": (NAME,),
    "decode_attention_backend": (NAME,),
    "sampling_backend": (NAME, "pytorch"),
    "mamba_ssm_dtype": ("float32",),
    "mamba_radix_cache_strategy": ("auto", "no_buffer"),
    "cuda_graph_backend_prefill": ("disabled",),
    "hicache_storage_backend": ("file",),
    "hicache_host_memory_mode": ("buffer_only",),
    "hicache_write_policy": ("write_through",),
    "hicache_storage_prefetch_policy": ("wait_complete",),
    "disaggregation_mode": ("prefill", "decode"),
    "disaggregation_transfer_backend": ("mooncake", "mooncake_tcp"),
    "disaggregation_decode_retraction_backup": ("cpu_tensor",),
    "weight_cache_mode": ("off",),
    "offload_group_size": (-1, 0),
    "moe_a2a_backend": ("none",),
    "pp_size": (1,),
    "attn_cp_size": (1,),
    "dcp_size": (1,),
    "moe_dp_size": (1,),
    "dwdp_size": (1,),
    "lm_head_vp_size": (1,),
    "speculative_eagle_topk": (1,),
    "speculative_draft_model_quantization": ("unquant",),
    "speculative_draft_load_format": ("auto", "safetensors"),
}

# Refused with any other value than their default.
FEATURES = (
    HostFeature("loading LoRA adapters beside a step", LEAVE_OUT, ("enable_lora_overlap_loading",)),
    HostFeature(
        "SGLang's layouts of LoRA adapters for experts",
        LEAVE_OUT,
        ("experts_shared_outer_loras", "lora_use_virtual_experts"),
    ),
    HostFeature(
        "SGLang's quantization",
        "Leave it out: a quantized checkpoint needs no option, and ATOM_QUANTIZE quantizes on load.",
        _names("""
            modelopt_checkpoint_restore_path modelopt_checkpoint_save_path modelopt_export_path modelopt_quant
            quantization quantization_param_path quantize_and_serve rl_quant_profile
        """),
    ),
    HostFeature(
        "other ways to read a checkpoint",
        "Leave it out, and give a plain folder of safetensors files.",
        _names("""
            checkpoint_engine_wait_weights_before_ready custom_weight_loader decrypted_config_file
            decrypted_draft_config_file delete_ckpt_after_loading engine_info_bootstrap_port model_checksum
            model_loader_extra_config modelexpress_config remote_instance_weight_loader_backend
            remote_instance_weight_loader_seed_instance_ip remote_instance_weight_loader_seed_instance_service_port
            remote_instance_weight_loader_send_weights_group_ports
            remote_instance_weight_loader_start_seed_via_transfer_engine startup_weight_load_mode
            weight_cache_socket weight_cache_timeout weight_cache_transport weight_loader_disable_mmap
            weight_loader_drop_cache_after_load weight_loader_prefetch_checkpoints
            weight_loader_prefetch_num_threads
        """),
    ),
    HostFeature(
        "offloading",
        LEAVE_OUT,
        _names("""
            cpu_offload_gb enable_draft_weights_cpu_backup enable_memory_saver enable_paged_experts
            enable_weights_cpu_backup engram_config kt_cpuinfer kt_max_deferred_experts_per_token kt_method
            kt_num_gpu_experts kt_threadpool_count kt_weight_path offload_mode offload_num_in_group
            offload_prefetch_step paged_experts_enable_disk paged_experts_host_memory_gb paged_experts_num_resident
            ple_offload_backend ple_offload_dir ple_offload_embedding
        """),
    ),
    HostFeature(
        "other cache tiers than files",
        "Leave it out. To keep prompts on disk, give --enable-hierarchical-cache --hicache-storage-backend file.",
        _names("""
            enable_flexkv enable_hi_engram enable_hisparse enable_linker_mla_dedup enable_lmcache
            enable_mm_global_cache enable_prefix_mm_cache enable_unified_cache_external_linker flexkv_config_file
            hi_engram_config hisparse_config lmcache_config_file mm_global_cache_backend
            unified_cache_external_linker_backend unified_cache_external_linker_config
        """),
    ),
    HostFeature(
        "sizing or laying out a cache in the host's memory",
        "Leave it out: pages only pass through that memory. The disk's limit is max_size in "
        "--hicache-storage-backend-extra-config.",
        _names("""
            hicache_host_memory_fraction hicache_io_backend hicache_mem_layout hicache_ratio hicache_size
            hicache_storage_head_partition hicache_storage_key_scheme hicache_storage_layer_partition
        """),
    ),
    HostFeature(
        "other cache layouts",
        LEAVE_OUT,
        _names("""
            c128_page_size cp_kv_layout decode_state_free_radix_default enable_decoder_swa_bounded_replay
            enable_dsa_cache_layer_split enable_encoder_swa_bounded_replay enable_int8_mamba_checkpoint
            enable_kv_cache_sharding enable_linear_replayssm enable_linear_replayssm_spec
            enable_mamba_cache_stochastic_rounding enable_page_major_kv_layout enable_unified_memory
            indexer_kv_cache_dtype int8_mamba_ckpt_size linear_replayssm_cache_len mamba_cache_philox_rounds
            mamba_track_interval prefill_only_disable_kv_cache qsa_indexer_dtype radix_cache_backend
            swa_prefix_tails uses_mamba_radix_cache
        """),
    ),
    HostFeature(
        "batch-invariant kernels",
        "Leave it out: a request's seed is honoured without it.",
        ("enable_deterministic_inference", "rl_on_policy_target"),
    ),
    HostFeature(
        "compilation", LEAVE_OUT, _names("enable_torch_compile enable_torch_compile_debug_mode torch_compile_max_bs")
    ),
    HostFeature(
        "saving a process or its graphs",
        LEAVE_OUT,
        _names("checkpoint_prepare_on_startup cuda_graph_persistence cuda_graph_persistence_config"),
    ),
    HostFeature(
        "graphs for prompts",
        LEAVE_OUT,
        _names("""
            cuda_graph_bs_prefill cuda_graph_max_bs_prefill cuda_graph_max_seq_len_prefill
            cuda_graph_prefill_max_context
        """),
    ),
    HostFeature(
        "overlapping batches",
        LEAVE_OUT,
        _names("""
            enable_pdmux enable_single_batch_overlap enable_two_batch_overlap pdmux_config_path sm_group_num
            tbo_token_distribution_threshold
        """),
    ),
    HostFeature("diffusion language models", LEAVE_OUT, _names("dllm_algorithm dllm_algorithm_config dllm_fdfo")),
    HostFeature(
        "looping over layers",
        LEAVE_OUT,
        _names("""
            inkling2_loop_num_passes inkling2_loop_share_cache inkling2_tool_call_author_name_mode
            training_free_loop
        """),
    ),
    HostFeature(
        "moving or recording experts",
        LEAVE_OUT,
        _names("""
            elastic_ep_backend elastic_ep_initial_size elastic_ep_retiree_lifecycle elastic_ep_reuse_cuda_graph
            elastic_ep_scale_timeout enable_elastic_expert_backup enable_eplb enable_waterfill ep_dispatch_algorithm
            ep_join_mode ep_join_rank_offset ep_num_redundant_experts eplb_algorithm
            eplb_min_rebalancing_utilization_threshold eplb_rebalance_layers_per_chunk eplb_rebalance_num_iterations
            expert_balancedness_report_mode expert_distribution_recorder_buffer_size
            expert_distribution_recorder_mode init_expert_location max_ep_size mooncake_ib_device
        """),
    ),
    HostFeature(
        "other ways to divide the model",
        "Leave it out, and divide the model with --tp-size, --attn-dp-size and --ep-size.",
        _names("""
            cp_strategy dcp_comm_backend dcp_replicate_q_proj dense_dwdp_size disable_attn_tp_gather
            enable_attn_tp_input_scattered enable_cp_decode_attn_tp enable_cp_tp_group_sharing
            enable_dense_mlp_attn_tp enable_dp_attention_local_control_broadcast enable_dp_lm_head
            enable_dynamic_chunking enable_layernorm_sp enable_megamoe_for_layernorm_sp enable_prefill_cp
            enable_shared_experts_attn_tp enable_tp_lm_head_all_to_all layernorm_sp_min_tokens mm_enable_dp_encoder
            moe_dense_tp_size pp_async_batch_depth pp_max_micro_batch_size shared_experts_dwdp_size
            shared_experts_tp_size
        """),
    ),
    HostFeature(
        "this kind of disaggregation",
        LEAVE_OUT,
        _names("""
            disaggregation_decode_allocation_policy disaggregation_decode_enable_offload_kvcache
            disaggregation_decode_enable_radix_cache disaggregation_decode_host_receive_threshold
            disaggregation_decode_radix_cache_prompt_only disaggregation_enable_kv_checksum
            disaggregation_max_top_logprobs_num enable_pd_role_switch num_reserved_decode_tokens
            optimistic_prefill_attempts
        """),
    ),
    HostFeature(
        "a separate server for the vision encoder",
        LEAVE_OUT,
        _names("""
            enable_adaptive_dispatch_to_encoder encoder_bootstrap_port encoder_only encoder_register_urls
            encoder_transfer_backend encoder_urls language_only
        """),
    ),
    HostFeature(
        "the gRPC server, whose requests it cannot check",
        "Leave it out, and use HTTP.",
        _names("""
            grpc_mode grpc_port grpc_response_timeout_secs grpc_worker_threads sidecar sidecar_args smg_grpc_mode
            smg_http_sidecar_port
        """),
    ),
    HostFeature("other ways to launch", LEAVE_OUT, ("gated_launch_port", "use_ray")),
    HostFeature(
        "a client's hashes of images, which decide what others find in the cache",
        LEAVE_OUT,
        ("trust_mm_content_hashes",),
    ),
    HostFeature(
        "other ways to process images",
        "Leave it out. To serve text alone, give --language-model-only.",
        _names("disable_multimodal enable_precise_embedding_interpolation enable_token_space_processor"),
    ),
    HostFeature("splitting documents", LEAVE_OUT, _names("uocr_doc_page_window uocr_doc_split uocr_max_page_tokens")),
    HostFeature("audio", LEAVE_OUT, ("asr_max_buffer_seconds", "asr_max_concurrent_sessions")),
    HostFeature(
        "watermarking",
        LEAVE_OUT,
        _names("""
            enable_watermark watermark_algorithm watermark_config watermark_context_history_size
            watermark_context_window watermark_default_enabled watermark_enforce_all watermark_key watermark_key_b
            watermark_keys watermark_max_probability watermark_mixing_probability watermark_ngram_len
            watermark_num_candidates watermark_skip_first_ngram_calls
        """),
    ),
    HostFeature("multi-item scoring", "Leave it out: /v1/score works without it.", ("enable_mis",)),
    HostFeature(
        "auxiliary outputs",
        LEAVE_OUT,
        _names("""
            aux_hidden_state_capture enable_prefill_weight_versions enable_return_aux_hidden_states
            enable_return_indexer_topk enable_return_routed_experts return_aux_hidden_state_layer_ids
            sampling_mask_max_tokens
        """),
    ),
    HostFeature(
        "SGLang's probes of its own models",
        "Leave it out. `atom verify` compares a model layer by layer.",
        _names("""
            debug_tensor_dump_input_file debug_tensor_dump_layers debug_tensor_dump_output_folder
            enable_layerwise_nvtx_marker forward_hooks kv_canary kv_canary_real_data kv_canary_sweep_interval
            msprobe_dump_config
        """),
    ),
    HostFeature(
        "this kind of speculation",
        LEAVE_OUT,
        _names("""
            decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank decoupled_spec_role
            enable_multi_layer_eagle spec_trace_dir speculative_accept_threshold_acc
            speculative_accept_threshold_single speculative_adaptive_config speculative_attention_mode
            speculative_boundary_reduction speculative_dflash_block_size speculative_dflash_draft_kv_ring
            speculative_dfly_block_size speculative_domino_candidate_pool_size speculative_draft_attention_backend
            speculative_draft_kv_cache_dtype speculative_draft_sink_size speculative_draft_window_size
            speculative_dsa_topk_backend speculative_dspark_align_verify_tokens_to_graph_tier
            speculative_dspark_block_size speculative_dspark_confidence_sts_path speculative_dspark_lm_head_dtype
            speculative_dspark_sps_table_path speculative_enable_w4a4_mxfp4_megamoe speculative_moe_a2a_backend
            speculative_moe_runner_backend speculative_ngram_capacity speculative_ngram_external_corpus_max_tokens
            speculative_ngram_external_corpus_path speculative_ngram_external_sam_budget
            speculative_ngram_match_type speculative_ngram_max_bfs_breadth speculative_ngram_min_bfs_breadth
            speculative_token_map speculative_use_block_verification speculative_use_rejection_sampling
            uno_lora_path
        """),
    ),
    HostFeature(
        "a choice among SGLang's own kernels",
        "Leave it out: ATOM chooses its own.",
        _names("""
            bf16_gemm_backend boundary_reduction deepep_config deepep_dispatcher_output_dtype deepep_mode
            deepep_v2_mode dsa_decode_backend dsa_paged_mqa_logits_backend dsa_prefill_backend dsa_topk_backend
            dsa_triton_union dsv4_attn_backend dsv4_prefill_backend enable_aiter_allreduce_fusion
            enable_amd_monokernel enable_deepseek_v4_fp4_indexer enable_dsa_fp4_indexer enable_dsa_fused_indexer
            enable_flashindexer enable_flashinfer_allreduce_fusion enable_flashmla_prefill_token_packing
            enable_fp4_indexer enable_fused_moe_sum_all_reduce enable_fused_qk_norm_rope enable_lean_attention
            enable_mscclpp enable_nvidia_megakernel enable_quant_communications enable_scattered_sconv
            enable_symm_mem enable_tf32_matmul enable_torch_symm_mem enable_w4a4_mxfp4_megamoe
            enforce_shared_experts_fusion flashinfer_a2a_dispatch_type flashinfer_allreduce_fusion_backend
            flashinfer_autotune_skip_ops flashinfer_mla_disable_ragged flashinfer_mxfp4_moe_precision
            fp4_gemm_runner_backend fp8_gemm_runner_backend fuseep_mode linear_attn_backend
            linear_attn_decode_backend linear_attn_prefill_backend linear_attn_verify_backend mamba_backend
            mlx_enable_sampling mm_attention_backend moe_ascend_ops_config moe_runner_backend
            prefill_kv_cache_dequant_dtype triton_attention_num_kv_splits triton_attention_reduce_in_fp32
            triton_attention_split_tile_size
        """),
    ),
)

CLASSIFIED = classified(FEATURES, HONOURED, CHOICES)
