"""Every change that ATOM makes to SGLang itself, where it has no extension point. Only where ATOM is serving.

Each patch is idempotent and raises if its target has moved, which SGLang's own hook registry would only log.
Unless noted, all supported versions need it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from atom_core import registry
from atom_core.hosting import patching, startup
from atom_core.hosting.source import Source
from atom_core.parallel import amd
from atom_core.runtime.budget import GIB
from atom_sglang import checkpoint, compat, controls, failures, gguf, isolation, lora, pacing, requests
from atom_sglang.names import host_name

_SRT = "sglang.srt"
_FRONT = f"{_SRT}.managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = f"{_SRT}.managers.scheduler:Scheduler"
_AVAILABLE_BYTES = f"{_SRT}.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes"


def apply() -> None:
    """The patches for every device."""
    patching.wrap(f"{_SRT}.configs.model_config:get_config", _screen_config)
    # The weight format is the core's business. SGLang would search the folder and the hub for one.
    patching.wrap(f"{_SRT}.configs.model_config:ModelConfig._verify_quantization", _skip)
    patching.wrap(f"{_SRT}.configs.model_config:ModelConfig._parse_quant_hf_config", _skip)
    # It serves one of SGLang's own models, and would read config.json before the core has judged it.
    patching.wrap(f"{_SRT}.arg_groups.muse_spark_hook:apply_muse_spark_env_defaults", _skip)
    # It would put SGLang's own kernels for recurrent layers in front of the back end.
    setup = f"{_SRT}.model_executor.model_runner_components.attention_backend_setup"
    patching.wrap(f"{setup}:attn_backend_wrapper", _unwrapped)
    if not compat.before_1_0():
        patching.wrap(f"{_SRT}.sampling.sampling_params_pool:_any_row_with_seed", _any_row_with_seed)
    _allow_text_alone()
    _check_requests()
    _fail_bad_rows()
    _isolate_requests()


def _allow_text_alone() -> None:
    """SGLang keeps --language-model-only for a list of its own models. Each of ATOM's runs without its tower."""
    arguments, name = patching.locate(f"{_SRT}.server_args:ServerArgs.LANGUAGE_MODEL_ONLY_ARCHITECTURES")
    setattr(arguments, name, tuple(sorted({*getattr(arguments, name), *registry.architectures()})))


def _check_requests() -> None:
    requests.check_tables()
    patching.wrap(f"{_FRONT}.generate_request", requests.generate)
    patching.wrap(f"{_FRONT}._validate_one_request", requests.check_prompt)
    # Not on SGLang's app itself, which every process would then have to import.
    patching.wrap("fastapi:FastAPI.build_middleware_stack", requests.build_app)
    openai = f"{_SRT}.entrypoints.openai.serving_base:OpenAIServingBase"
    patching.wrap(f"{openai}.create_error_response", requests.respond_with_error)
    for method, wrapper in controls.wrappers().items():
        patching.wrap(f"{_FRONT}.{method}", wrapper)
    updater = f"{_SRT}.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
    patching.wrap(f"{updater}.save_remote_model", controls.refuse_saving)
    patching.wrap(f"{updater}.save_sharded_model", controls.refuse_saving)


def _fail_bad_rows() -> None:
    patching.wrap(f"{_SRT}.model_executor.model_runner:ModelRunner.forward", failures.after_forward)
    patching.wrap(f"{_SRT}.layers.sampler:Sampler.forward", failures.before_sampling)
    patching.wrap(f"{_SCHEDULER}.process_batch_result", failures.before_results)
    patching.wrap(f"{_SRT}.managers.schedule_batch:Req.update_finish_state", failures.finish)
    patching.wrap(f"{_FRONT}._handle_abort_finish_reason", failures.report)


def _isolate_requests() -> None:
    patching.wrap(f"{_SCHEDULER}.handle_generate_request", isolation.admit)
    patching.wrap(f"{_SCHEDULER}.handle_embedding_request", isolation.admit_pooled)
    if compat.before_1_0():
        patching.wrap(f"{_SCHEDULER}.abort_request", isolation.abort_exactly)
        results = f"{_SRT}.managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
        patching.wrap(f"{results}.process_batch_result_prefill", isolation.drop_unread_logprobs)
    else:
        patching.wrap(f"{_SRT}.managers.io_struct:AbortReq.matches", isolation.matches_exactly)


def offer_arguments(wrapper: Callable[..., Any]) -> None:
    """SGLang calls no plugin before it first looks at the model."""
    patching.wrap(f"{_SRT}.server_args:ServerArgs.resolve_once", wrapper)


def apply_on_gpu() -> None:
    """The patches for SGLang's own platform."""
    patching.wrap(f"{_SRT}.distributed.parallel_state:GroupCoordinator.graph_capture", amd.capturing)
    patching.wrap(_AVAILABLE_BYTES, _leave_room_for_drafts)


def apply_on_cpu() -> None:
    """The patches for ATOM's platform."""
    offer_arguments(gguf.substitute_folder)
    patching.wrap(_AVAILABLE_BYTES, _cache_bytes)
    # It pads heads and widths until they divide. The core refuses such a layout instead.
    patching.wrap(f"{_SRT}.model_executor.model_runner:adjust_config_with_unaligned_cpu_tp", _unchanged)
    patching.wrap(f"{_SRT}.model_executor.model_runner:ModelRunner.init_lora_manager", lora.attach)
    patching.wrap(f"{_SCHEDULER}.init_chunked_prefill", pacing.attach)
    patching.wrap(f"{_SCHEDULER}.get_new_batch_prefill", pacing.choose_prompts)
    patching.wrap(f"{_SCHEDULER}.run_batch", pacing.time_step)
    # For the slots that speculation keeps ahead, SGLang has only compiled kernels.
    patching.wrap(f"{_SRT}.mem_cache.allocation:assign_req_to_token_pool_func", _assign_slots)
    patching.wrap(f"{_SRT}.mem_cache.allocation:get_last_loc", _last_slots)
    if compat.before_1_0():
        patching.wrap(f"{_FRONT}._send_one_request", _vary_seeds)
        patching.wrap(f"{_SRT}.sampling.sampling_batch_info:SamplingBatchInfo.from_schedule_batch", _with_seeds)
        # Otherwise DP attention pins memory, which needs a GPU's driver.
        batches, is_cpu = patching.locate(f"{_SRT}.model_executor.forward_batch_info:_is_cpu")
        setattr(batches, is_cpu, getattr(batches, is_cpu) or True)


def _unwrapped(original: Any, runner: Any, full_attn_backend: Any) -> Any:
    return full_attn_backend


def _assign_slots(
    original: Any,
    req_pool_indices: Any,
    req_to_token: Any,
    start_offset: Any,
    end_offset: Any,
    out_cache_loc: Any,
    batch_size: int,
) -> None:
    slots_by_request = out_cache_loc.split((end_offset - start_offset).tolist())
    for row, start, slots in zip(req_pool_indices.tolist(), start_offset.tolist(), slots_by_request, strict=True):
        req_to_token[row, start : start + len(slots)] = slots


def _last_slots(original: Any, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.mem_cache.allocation import get_last_loc_torch

    return get_last_loc_torch(*args, **kwargs)


def _leave_room_for_drafts(original: Any, configurator: Any, pre_model_load_memory: float) -> int:
    size = original(configurator, pre_model_load_memory)
    speculator = configurator.model.speculator
    return int(size / (1 + speculator.cache_overhead) if speculator else size)


def _unchanged(original: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    return model_config


def _screen_config(get_config: Any, model: str, *args: Any, **kwargs: Any) -> Any:
    """The core must see config.json before SGLang does, and a config factory can only act before or after it all."""

    def read(**changes: Any) -> Any:
        return copy.deepcopy(get_config(model, *args, **kwargs | changes))  # SGLang caches what it has read

    plain = functools.partial(read, model_override_args=None) if kwargs.get("model_override_args") else None
    hf_config = Source(model, kwargs.get("revision")).screen_config(read, plain)
    row = registry.find(hf_config.architectures)
    hf_config.architectures = [host_name(row)]
    indexer_key = row.host_keys.indexer
    if getattr(hf_config, indexer_key, None):
        # The core keeps an indexer's keys in the rows of the latents. SGLang would make a pool of its own for them.
        vars(hf_config)[indexer_key] = None
    return hf_config


def _skip(original: Any, *args: Any, **kwargs: Any) -> None:
    return None


def _vary_seeds(send: Any, manager: Any, tokenized_obj: Any) -> Any:
    """The `n` samples of a prompt share one set of parameters, and with one seed they would all be alike."""
    shared = tokenized_obj.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        tokenized_obj.sampling_params = copy.copy(shared)
        shared.sampling_seed = (shared.sampling_seed + 1) % 2**63
    return send(manager, tokenized_obj)


def _with_seeds(from_schedule_batch: Any, cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang ignores a request's seed unless its batch-invariant GPU kernels are on."""
    info = from_schedule_batch(cls, batch, *args, **kwargs)
    # Every rank's generator has the same seed, so they agree on the draws of requests that bring none.
    info.sampling_seed = torch.randint(2**62, (len(batch.reqs),))
    for row, request in enumerate(batch.reqs):
        if request.sampling_params.sampling_seed is not None:
            info.sampling_seed[row] = request.sampling_params.sampling_seed
    return info


def _any_row_with_seed(original: Any, has_seed: Any, top_ks: Any) -> bool:
    """SGLang ignores seeds under speculation, for the sake of its own draft graphs."""
    return bool((has_seed & (top_ks > 1)).any())


def _cache_bytes(original: Any, configurator: Any, pre_model_load_memory: float) -> int:
    """SGLang would take nearly all of the machine's free memory, whatever the cgroup allows."""
    from sglang.srt.runtime_context import get_schedule, get_server_args

    core = configurator.model.core
    schedule = get_schedule()
    if not core.is_causal:
        (placeholder,) = checkpoint.cache_specs(core)
        return int(2 * core.context.max_tokens + schedule.page_size) * placeholder.bytes_per_token
    # The state comes out of this size too, and SGLang applies --max-total-tokens afterwards.
    tokens = None if configurator.model_config.atom_has_state else schedule.max_total_tokens
    size = startup.cache_bytes(
        core,
        longest=configurator.model_config.context_len,
        requests=schedule.max_running_requests,
        page_size=schedule.page_size,
        exact=tokens
        and (tokens + schedule.page_size) * sum(spec.bytes_per_token for spec in checkpoint.cache_specs(core)),
        # As the user gave it: the resolved default is meant for a GPU.
        fraction=get_server_args().mem_fraction_static,
        speculator=configurator.model.speculator,
    )
    # The smallest, since all ranks must schedule alike.
    size = -int(core.context.groups.ep.largest(-size))
    if configurator.model_config.atom_has_state:
        size = int(configurator._handle_max_mamba_cache(size / GIB) * GIB)
        if size <= 0:
            raise MemoryError("ATOM has no memory for the cache beside the states. Lower --max-running-requests.")
    return size
