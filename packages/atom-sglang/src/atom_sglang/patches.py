"""The table of ATOM's patches of SGLang, which it applies only where it serves. Some subjects bring their own rows.

A row that only some releases need depends on what the installed one has.
"""

from collections.abc import Callable, Iterator
from typing import Any

from atom_core import registry
from atom_core.hosting import chat_templates, patching, progress, releases
from atom_core.hosting.patching import Patch
from atom_core.parallel import amd
from atom_sglang import compat, failures, launch, release_check
from atom_sglang.connectors import attaching
from atom_sglang.guards import admission, audio, controls, embedding_requests, isolation, ollama, routes
from atom_sglang.guards.lora import acquire as acquire_loras
from atom_sglang.log import logger
from atom_sglang.names import host_name
from atom_sglang.translation import (
    cache_size,
    checkpoint,
    hidden_states,
    long_context,
    lora,
    pacing,
    penalties,
    pools,
    seeds,
    source,
    state,
    steps,
    tool_calls,
)

_SRT = "sglang.srt"
_CONFIG = f"{_SRT}.configs.model_config"
_FRONT = f"{_SRT}.managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = f"{_SRT}.managers.scheduler:Scheduler"
_REQUEST = f"{_SRT}.managers.schedule_batch:Req"
_RESULTS = f"{_SRT}.managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
_RUNNER = f"{_SRT}.model_executor.model_runner:ModelRunner"
_ROUTES = f"{_SRT}.entrypoints"
_AVAILABLE_BYTES = f"{_SRT}.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes"


def apply(on_gpu: bool) -> None:
    """Installs the table. Where two rows have one target, the later wraps the earlier."""
    rows = [*_model(), *_start(), *_requests(), *_answers(), *_failures(), *_isolation()]
    rows += [*embedding_requests.PATCHES, *long_context.PATCHES, *chat_templates.PATCHES]
    rows += _gpu() if on_gpu else _cpu()
    patching.apply(rows, logger)


def offer_arguments(wrapper: Callable[..., Any]) -> None:
    """On a GPU, the rows that must be in place before it is known whether ATOM will serve."""
    patching.apply(_entrances(wrapper), logger)


def _entrances(resolve_arguments: Callable[..., Any]) -> Iterator[Patch]:
    yield Patch(
        f"{_SRT}.server_args:ServerArgs.resolve_once", resolve_arguments, "sees the model's path before SGLang reads it"
    )
    yield Patch(
        f"{_ROUTES}.engine:Engine._launch_subprocesses",
        launch.start_processes,
        "keeps the ranks' rendezvous off the network, and checks a newer release",
    )


def _model() -> Iterator[Patch]:
    yield Patch(f"{_CONFIG}:get_config", checkpoint.screen_config, "lets ATOM judge config.json first")
    yield Patch(
        f"{_SRT}.managers.tokenizer_manager:get_processor",
        checkpoint.keep_image_sizes,
        "scales images as the checkpoint says",
    )
    for method in ("_verify_quantization", "_parse_quant_hf_config"):
        yield Patch(f"{_CONFIG}:ModelConfig.{method}", _skip, "leaves the weight format to ATOM")
    yield Patch(
        f"{_SRT}.arg_groups.muse_spark_hook:apply_muse_spark_env_defaults",
        _skip,
        "keeps SGLang from reading config.json before ATOM has judged it",
        essential=False,
    )
    yield Patch(
        f"{_SRT}.model_executor.model_runner_components.attention_backend_setup:attn_backend_wrapper",
        _unwrapped,
        "keeps SGLang's own kernels for recurrent layers out",
    )
    for module in ("configs.hybrid_arch", "mem_cache.kv_cache_builder"):
        yield Patch(f"{_SRT}.{module}:mamba2_config", state.layout_of, "sizes recurrent state as ATOM needs it")
    yield Patch(
        f"{_SRT}.server_args:ServerArgs.LANGUAGE_MODEL_ONLY_ARCHITECTURES",
        {*registry.architectures(), *map(host_name, registry.architectures().values())},
        "allows --language-model-only for all of ATOM's models",
        essential=False,
        install=_extend,
    )
    if patching.exists(target := f"{_SRT}.utils.hf_transformers.config:get_hf_text_config"):
        yield Patch(target, compat.allow_global_shapes, "reads a config whose layers differ in shape", essential=False)


def _start() -> Iterator[Patch]:
    yield progress.PATCH
    for process in (_SCHEDULER, f"{_SRT}.managers.data_parallel_controller:DataParallelController"):
        yield Patch(f"{process}.__init__", launch.relay_refusal, "hands a refusal to the caller", essential=False)
    if releases.SGLANG.is_newer:
        reason = "compares a newer release's answers with ATOM's own"
        yield Patch(f"{_SCHEDULER}.handle_rpc_request", release_check.compare, reason)


def _requests() -> Iterator[Patch]:
    yield Patch(f"{_FRONT}.generate_request", admission.generate, "checks each request")
    yield Patch(f"{_FRONT}._validate_one_request", admission.check_prompt, "checks each prompt")
    yield Patch(f"{_FRONT}._create_tokenized_object", audio.check_features, "checks a recording's features")
    adapter = "sglang.srt.entrypoints.openai.transcription_adapters.whisper:WhisperAdapter"
    yield Patch(f"{adapter}._parse_segments", audio.parse_segments, "reads each model's own timestamps")
    for target, feature in admission.refused_fields():
        yield Patch(target, None, f"refuses {feature.description}", install=_require)

    reason = "answers a malformed request with status 400"
    openai = f"{_ROUTES}.openai.serving_base:OpenAIServingBase"
    # Not on SGLang's app itself, which every process would then have to import.
    yield Patch("fastapi:FastAPI.build_middleware_stack", routes.build_app, "refuses a route that ATOM cannot serve")
    yield Patch(f"{openai}.create_error_response", routes.respond_with_error, reason, essential=False)

    for target, wrapper in (
        (f"{openai}.handle_request", routes.check_openai),
        (f"{_ROUTES}.openai.serving_responses:OpenAIServingResponses.create_responses", routes.check_responses),
        (f"{_ROUTES}.anthropic.serving:AnthropicServing.handle_messages", routes.check_anthropic),
        (f"{_ROUTES}.ollama.serving:OllamaServing.handle_chat", ollama.handle),
        (f"{_ROUTES}.ollama.serving:OllamaServing.handle_generate", ollama.handle),
    ):
        yield Patch(target, wrapper, "refuses tools and other fields that a route would drop")

    for method, control in controls.wrappers().items():
        if method not in controls.NOT_IN_EVERY_RELEASE or releases.SGLANG.expects(f"{_FRONT}.{method}"):
            yield Patch(f"{_FRONT}.{method}", control, "checks or refuses a control call")
    updater = f"{_SRT}.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
    for method in ("save_remote_model", "save_sharded_model"):
        yield Patch(f"{updater}.{method}", controls.refuse_saving, "refuses to save weights that SGLang cannot read")


def _answers() -> Iterator[Patch]:
    reason = "returns the hidden states of a whole prompt"
    yield Patch(f"{_REQUEST}._compute_max_prefix_len", hidden_states.limit_prefix, reason)
    yield Patch(f"{_RESULTS}._append_prefill_hidden_states", hidden_states.collect, reason)
    if compat.samples_by_batch():
        target = f"{_SRT}.sampling.penaltylib:BatchedPenalizerOrchestrator.__init__"
        yield Patch(target, penalties.count_nothing, "leaves the counting for the penalties to ATOM")


def _failures() -> Iterator[Patch]:
    reason = "fails a request whose logits hold no token"
    yield Patch(f"{_RUNNER}.forward", failures.after_forward, reason)
    yield Patch(f"{_SCHEDULER}.process_batch_result", failures.before_results, reason)
    yield Patch(f"{_REQUEST}.update_finish_state", failures.finish, reason)
    yield Patch(f"{_FRONT}._handle_abort_finish_reason", failures.report, reason)
    yield Patch(f"{_SCHEDULER}.run_batch", failures.after_chunk, "keeps pages with NaN out of the radix cache")


def _isolation() -> Iterator[Patch]:
    reason = "keeps one request's error from ending the server"
    yield Patch(f"{_SCHEDULER}.handle_generate_request", isolation.admit, reason)
    yield Patch(f"{_SCHEDULER}.handle_embedding_request", isolation.admit_pooled, reason)
    reason = "keeps a request that nearly fills the cache from waiting without end"
    yield Patch(f"{_SCHEDULER}.init_req_max_new_tokens", isolation.fit_into_cache, reason, essential=False)
    reason = "aborts only the request with exactly that id"
    if patching.exists(matches := f"{_SRT}.managers.io_struct:AbortReq.matches"):
        yield Patch(matches, isolation.matches_exactly, reason)
    else:
        yield Patch(f"{_SCHEDULER}.abort_request", isolation.abort_exactly, reason)


def _gpu() -> Iterator[Patch]:
    target = f"{_SRT}.distributed.parallel_state:GroupCoordinator.graph_capture"
    yield Patch(target, amd.capturing, "lets AITER's all-reduce be captured")
    yield Patch(_AVAILABLE_BYTES, cache_size.on_gpu, "leaves room for a drafter's caches")
    yield from host_steps()


def host_steps() -> Iterator[Patch]:
    """For SGLang's own sampler and its overlap scheduler, which only a GPU uses."""
    reason = "fails a request whose rules leave no token"
    yield Patch(f"{_SRT}.layers.sampler:Sampler.forward", failures.before_sampling, reason)
    if compat.samples_by_batch():
        target = f"{_SRT}.model_executor.forward_batch_info:ForwardBatch.init_new"
        yield Patch(target, penalties.add_to_step, "counts every generated token for the penalties")
    else:
        target = f"{_SRT}.sampling.sampling_params_pool:_any_row_with_seed"
        yield Patch(target, seeds.any_row_with_seed, "honours seeds under speculation")
    if not patching.exists(f"{_RESULTS}._rows_still_in_batch"):
        target = f"{_RESULTS}.process_batch_result_prefill"
        yield Patch(target, isolation.drop_unread_logprobs, "keeps a prompt's logprobs with their request")


def _cpu() -> Iterator[Patch]:
    yield from _entrances(source.restate)
    target = f"{_ROUTES}.engine:_set_envs_and_config"
    yield Patch(target, launch.prefer_forking, "imports SGLang only once", essential=False)
    target = f"{_SRT}.arg_groups.validation_hook:is_runai_obj_uri"
    yield Patch(target, source.allow_colon, "serves a model under a name such as ORG/REPO:Q4_K_M", essential=False)
    reason = "runs each decode in ATOM's loop, and chooses every token there"
    yield Patch(f"{_SCHEDULER}.init_model_worker", steps.attach, reason)
    yield Patch(f"{_SRT}.managers.tp_worker:TpModelWorker.forward_batch_generation", steps.run, reason)
    yield Patch(f"{_SCHEDULER}.init_model_worker", attaching.attach, "adds the rows of the KV connectors in use")
    target = f"{_SRT}.multimodal.processors.base_processor:build_processor_fingerprint"
    yield Patch(target, attaching.name_images, "hashes an image alike wherever the model lies", essential=False)
    target = f"{_SRT}.managers.prefill_delayer:PrefillDelayer.__init__"
    yield Patch(target, steps.allow_delayer, "allows the prefill delayer without overlap", essential=False)
    reason = "makes the scheduler idle as soon as it has sent its last answer"
    yield Patch(f"{_SCHEDULER}.process_batch_result", steps.come_to_rest, reason, essential=False)
    yield from tool_calls.patches()
    yield Patch(_AVAILABLE_BYTES, cache_size.on_cpu, "sizes the cache within the process's memory")
    target = f"{_SRT}.model_executor.model_runner:adjust_config_with_unaligned_cpu_tp"
    yield Patch(target, _unchanged, "keeps SGLang from padding heads and widths")
    yield Patch(f"{_RUNNER}.init_lora_manager", lora.attach, "runs LoRA adapters in ATOM's model")
    yield Patch(
        f"{_FRONT}._resolve_lora_path", acquire_loras, "reloads an evicted LoRA adapter for all who wait for it"
    )
    yield Patch(
        f"{_SRT}.arg_groups.lora_hook:check_lora_speculative_compatibility",
        _skip,
        "allows LoRA beside speculation",
        essential=False,
    )

    reason = "shortens chunks beside a stream"
    yield Patch(f"{_SCHEDULER}.init_chunked_prefill", pacing.attach, reason, essential=False)
    yield Patch(f"{_SCHEDULER}.get_new_batch_prefill", pacing.choose_prompts, reason, essential=False)
    yield Patch(f"{_SCHEDULER}.run_batch", pacing.time_step, reason, essential=False)

    reason = "assigns the slots for bursts and drafts without a GPU's kernels"
    yield Patch(f"{_SRT}.mem_cache.allocation:assign_req_to_token_pool_func", pools.assign_slots, reason)
    yield Patch(f"{_SRT}.mem_cache.allocation:get_last_loc", pools.last_slots, reason)
    target = f"{_SRT}.mem_cache.allocator.token:TokenToKVPoolAllocator.free"
    yield Patch(target, pools.reuse_first, "uses freed slots again before new ones", essential=False)
    if compat.samples_by_batch():
        yield Patch(f"{_FRONT}._send_one_request", seeds.vary_seeds, "gives each of n samples its own seed")
        yield Patch(
            f"{_SRT}.model_executor.forward_batch_info:_is_cpu",
            True,
            "keeps DP attention from pinning memory, which needs a GPU's driver",
            essential=False,
            install=patching.assign,
        )


def _extend(target: str, names: Any) -> None:
    patching.assign(target, tuple(sorted({*patching.find(target), *names})))


def _require(target: str, unused: None) -> None:
    """Changes nothing. Under another name, a refused field would go unrefused."""
    patching.find(target)


def _skip(original: Any, *args: Any, **kwargs: Any) -> None:
    return None


def _unwrapped(original: Any, runner: Any, full_attn_backend: Any) -> Any:
    return full_attn_backend


def _unchanged(original: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    return model_config
