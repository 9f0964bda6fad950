"""Every change that ATOM makes to vLLM itself, where it has no extension point. Only where ATOM is serving.

Each patch is idempotent and raises if its target has moved. Unless noted, all supported versions need it.
"""

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from atom_core.hosting import patching

_RUNNER = "vllm.v1.worker.gpu"
_REJECTION = f"{_RUNNER}.spec_decode.rejection_sampler"
_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"


@functools.cache
def apply_to_config() -> None:
    """On a CPU, in every process."""
    from atom_vllm import admission, compat, gguf, pacing

    _pass_triton_check("vllm.config.vllm")  # 0.30 to 0.33
    patching.wrap("vllm.config.model:get_config", _screen_config)
    patching.wrap("vllm.engine.arg_utils:EngineArgs.create_engine_config", _screen_arguments)
    for method in ("create_engine_config", "create_model_config"):
        patching.wrap(f"vllm.engine.arg_utils:EngineArgs.{method}", gguf.substitute_folder)
    patching.wrap("vllm.engine.arg_utils:EngineArgs.create_speculative_config", _screen_speculation)
    if compat.leaves_its_runner_for_ngrams():
        patching.wrap("vllm.config.vllm:VllmConfig._get_v2_model_runner_unsupported_features", _allow_ngrams)
    patching.wrap("vllm.exceptions:VLLMValidationError.__init__", admission.reword)
    patching.wrap(f"{_INPUTS}.assign_request_id", admission.admit_parser_options)
    patching.wrap("vllm.renderers.base:BaseRenderer._process_embeds", admission.refuse_embeddings)
    patching.wrap("vllm.renderers.base:BaseRenderer._process_multimodal", admission.read_media)
    patching.wrap("vllm.multimodal.media.connector:MediaConnector._load_data_url", admission.read_media)
    patching.wrap(f"{_SCHEDULER}.__init__", _schedule_drafts)
    patching.wrap(f"{_SCHEDULER}.__init__", pacing.attach)
    patching.wrap(f"{_SCHEDULER}._try_schedule_encoder_inputs", _stop_before_a_cut_image)
    patching.wrap(f"{_SCHEDULER}.schedule", pacing.schedule)
    patching.wrap(f"{_SCHEDULER}.update_from_output", pacing.time_step)
    _apply_to_engine()


def apply_on_gpu(platform: type) -> None:
    """With ATOM_GPU=1, in every process."""
    from atom_core.parallel import amd

    patching.wrap("vllm.config.model:get_config", _note_config)
    # The platform is vLLM's own, so ATOM's hook into the config has to be added to it.
    patching.wrap(f"{platform.__module__}:{platform.__name__}.apply_config_platform_defaults", _offer_config)
    patching.wrap(f"{_RUNNER}.model_runner:GPUModelRunner.load_model", _propose_with_the_core)
    patching.wrap("vllm.v1.worker.gpu_worker:Worker.determine_available_memory", _leave_room_for_drafts)
    patching.wrap("vllm.distributed.parallel_state:GroupCoordinator.graph_capture", amd.capturing)
    _apply_to_engine()


def _apply_to_engine() -> None:
    """What keeps one request or call from harming others. Each leaves an engine with vLLM's own model as it is."""
    from atom_vllm import admission, compat, controls, failures

    # The platform's own hook for requests is told neither the engine nor the finished request.
    patching.wrap(f"{_INPUTS}.process_inputs", admission.admit)
    patching.wrap(f"{_INPUTS}._validate_lora", admission.check_lora)
    patching.wrap(f"{_SCHEDULER}.update_from_output", failures.end_requests)
    patching.wrap("vllm.v1.engine.output_processor:OutputProcessor.process_outputs", failures.raise_to_clients)
    for loop in ("_run_engine", "_run_tiling_engine"):
        patching.wrap(f"vllm.entrypoints.llm:LLM.{loop}", failures.raise_to_caller)
    patching.wrap("vllm.entrypoints.openai.models.serving:OpenAIServingModels.load_lora_adapter", controls.load_lora)
    for method in ("encode", "score"):
        patching.wrap(f"vllm.entrypoints.llm:LLM.{method}", controls.pool)
    for engine in ("vllm.v1.engine.llm_engine:LLMEngine", "vllm.v1.engine.async_llm:AsyncLLM"):
        patching.wrap(f"{engine}.sleep", controls.sleep)
        patching.wrap(f"{engine}.collective_rpc", controls.call_workers)
        patching.wrap(f"{engine}.add_lora", controls.add_lora)
        for method in ("remove_lora", "pin_lora"):
            patching.wrap(f"{engine}.{method}", controls.change_lora)
        if compat.has("release_kv_cache_memory"):
            patching.wrap(f"{engine}.release_kv_cache_memory", controls.release)


@functools.cache
def apply_to_runner() -> None:
    """On any device, in a process that loads ATOM's model."""
    from atom_vllm import failures

    patching.wrap(f"{_RUNNER}.sample.sampler:Sampler.sample", failures.watch_sampler)
    patching.wrap(f"{_RUNNER}.model_runner:GPUModelRunner.sample_tokens", failures.watch_step)
    patching.wrap(f"{_RUNNER}.async_utils:AsyncOutput.get_output", failures.find_causes)


@functools.cache
def apply_to_worker() -> None:
    """On a CPU, before the worker's own imports."""
    # vLLM's own stand-ins for torch's streams, events and pinned memory. Importing it installs them.
    importlib.import_module("vllm.v1.worker.cpu.shm")
    importlib.import_module(f"{_RUNNER}.model_runner")
    _pass_triton_check("vllm.v1.worker.gpu_worker")  # from 0.33
    _complete_triton_placeholder()
    patching.wrap(f"{_RUNNER}.sample.sampler:Sampler.sample", _sample_plainly)
    patching.wrap(f"{_REJECTION}:rejection_sample", _verify)
    # vLLM's proposers are made of Triton kernels. The runner puts ATOM's in place.
    patching.wrap(f"{_RUNNER}.model_runner:init_speculator", lambda original, *args, **kwargs: None)
    for target, replacement in runner_replacements().items():
        _replace(target, replacement)


def _pass_triton_check(module_name: str) -> None:
    """The model runner demands Triton only for the kernels that are replaced below."""
    module: Any = importlib.import_module(module_name)
    if hasattr(module, "HAS_TRITON"):
        module.HAS_TRITON = True


def _complete_triton_placeholder() -> None:
    """The runner sizes some launches with a helper that vLLM's stand-in for Triton lacks."""
    from vllm.triton_utils import triton
    from vllm.utils.math_utils import next_power_of_2

    if not hasattr(triton, "next_power_of_2"):
        triton.next_power_of_2 = next_power_of_2


def _screen_config(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """The core must see config.json before vLLM does, and no platform hook runs that early."""
    source, read, read_plain = _readers(get_config, model, trust_remote_code, revision, *args, **kwargs)
    return source.screen_config(read, read_plain)


def _note_config(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    source, read, read_plain = _readers(get_config, model, trust_remote_code, revision, *args, **kwargs)
    return source.note_config(read, read_plain)


def _readers(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> tuple[Any, Any, Any]:
    """The checkpoint, a function that reads its config, and one that reads it without overrides if there are any."""
    from atom_core.hosting.source import Source

    read = functools.partial(get_config, model, trust_remote_code, revision, *args, **kwargs)
    no_overrides = {name: None for name in ("hf_overrides_kw", "hf_overrides_fn") if kwargs.get(name)}
    read_plain = functools.partial(read, **no_overrides) if no_overrides else None
    return Source(model, revision, token=kwargs.get("token")), read, read_plain


def _offer_config(apply_defaults: Any, platform: type, vllm_config: Any) -> None:
    from atom_vllm import gpu

    gpu.take_over(vllm_config)
    apply_defaults(platform, vllm_config)


def _propose_with_the_core(load_model: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Before vLLM's own proposer would load a head of its own."""
    from atom_vllm import checkpoint
    from atom_vllm.proposers import Proposer

    if runner.speculative_config and checkpoint.is_served(runner.vllm_config):
        runner.speculator = Proposer(runner)
    return load_model(runner, *args, **kwargs)


def _leave_room_for_drafts(determine: Any, worker: Any) -> int:
    size = determine(worker)
    speculator = getattr(worker.model_runner.get_model(), "speculator", None)
    return int(size / (1 + speculator.cache_overhead) if speculator else size)


def _screen_arguments(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    from atom_core.hosting.source import Source
    from atom_vllm import checkpoint, pacing, refusals

    refusals.check_arguments(arguments)
    pacing.note_arguments(arguments)
    checkpoint.note_implementation(arguments)
    # vLLM's search for a draft model parses config.json, whatever its size, before `get_config` is called.
    Source(arguments.model, arguments.revision, token=arguments.hf_token).stored_config()
    return create(arguments, *args, **kwargs)


def _screen_speculation(create: Any, args: Any, target_model_config: Any, *others: Any, **kwargs: Any) -> Any:
    """vLLM would first fetch a draft model, or stumble over a checkpoint that has no head."""
    from atom_vllm import checkpoint, compat, refusals

    flags = {"method": "spec_method", "model": "spec_model", "num_speculative_tokens": "spec_tokens"}
    options = {key: value for key, flag in flags.items() if (value := compat.option(args, flag)) is not None}
    options |= {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    if not options:
        return create(args, target_model_config, *others, **kwargs)
    refusals.check_speculation(options)
    if options.get("method") == "mtp":
        checkpoint.check_head(target_model_config)
    if options.get("model"):
        # vLLM would load the draft with its own code. For n-grams it only schedules what a proposer gives it.
        checkpoint.note_draft(args, options)
        args = copy.copy(args)
        args.spec_method = args.spec_model = args.spec_tokens = None
        args.speculative_config = {"method": "ngram", "num_speculative_tokens": options["num_speculative_tokens"]}
    return create(args, target_model_config, *others, **kwargs)


def _allow_ngrams(unsupported_features: Any, vllm_config: Any) -> list[str]:
    return [feature for feature in unsupported_features(vllm_config) if feature != "speculative method 'ngram'"]


def _schedule_drafts(initialize: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM pads a new request of one token with drafts, to fit a captured graph, unless it has a table of their counts.

    It then reports the padding's rows as prompt logprobs, with the tokens that an earlier request left behind.
    """
    from atom_vllm import checkpoint

    initialize(scheduler, *args, **kwargs)
    if scheduler.num_spec_tokens and scheduler.dynamic_sd_lookup is None:
        scheduler.dynamic_sd_lookup = [scheduler.num_spec_tokens] * (scheduler.max_num_running_reqs + 1)
    options = checkpoint.speculation_of(scheduler.vllm_config)
    if options and options.model:  # the draft's caches need pages ahead, which n-grams do not
        scheduler.num_lookahead_tokens = options.max_drafts


def _stop_before_a_cut_image(
    schedule: Any,
    scheduler: Any,
    request: Any,
    num_computed_tokens: int,
    num_new_tokens: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Despite --disable-chunked-mm-input, older versions cut an image that is cached or that starts a step."""
    if scheduler.scheduler_config.disable_chunked_mm_input:
        for place in (image.mm_position for image in request.mm_features):
            if place.offset < num_computed_tokens + num_new_tokens < place.offset + place.length:
                num_new_tokens = max(0, place.offset - num_computed_tokens)
    return schedule(scheduler, request, num_computed_tokens, num_new_tokens, *args, **kwargs)


_signature = functools.cache(inspect.signature)


def _verify(original: Any, target_logits: Any, *args: Any, **kwargs: Any) -> Any:
    from atom_vllm import failures
    from atom_vllm.runner_ops import drafts

    # The second parameter, which ATOM has no use for, differs in name between versions.
    given = _signature(original).bind(target_logits, *args, **kwargs).arguments
    sampled, counts = drafts.verify(
        target_logits,
        input_ids=given["draft_sampled"],
        cu_num_logits=given["cu_num_logits"],
        positions=given["pos"],
        rows=given["idx_mapping"],
        temperatures=given["temperature"],
        seeds=given["seed"],
        max_drafts=given["num_speculative_steps"],
    )
    failures.note_choice(target_logits[given["cu_num_logits"][:-1]], sampled[:, 0])
    return sampled, counts


def _sample_plainly(
    sample: Any,
    sampler: Any,
    logits: Any,
    expanded_idx_mapping: Any,
    idx_mapping: Any,
    idx_mapping_np: Any,
    pos: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The weights have just flushed every cache, so each of vLLM's checks for unused parameters is slow."""
    from atom_vllm.runner_ops import sampling

    if sampler.needs_logits_processing[idx_mapping_np].any():
        return sample(sampler, logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *args, **kwargs)
    states = sampler.sampling_states
    tokens = sampling.sample(
        logits,
        expanded_idx_mapping,
        states.temperature.gpu,
        states.seeds.gpu,
        pos,
        apply_temperature=False,
        is_drafting=False,
    )
    return tokens, logits


class _Kernel:
    """A function that is launched as a Triton kernel is: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.fn = function

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.fn


def runner_replacements() -> dict[str, Any]:
    """The model runner's uses of Triton, by "module:attribute", and what runs in their place.

    vLLM's registry of kernel overrides is not in 0.30, and would hand over raw pointers where these get tensors.
    """
    from atom_vllm.runner_ops import batch, drafts, logits, logprobs, sampling, tables

    axes = f"{_RUNNER}.mm.rope:RopeState.prepare_positions"
    by_count = "num_computed_tokens" in _parameters(getattr(*patching.locate(axes)))
    newer = {f"{_REJECTION}:gather_draft_sampled": drafts.gather_draft_sampled}
    return (newer if hasattr(importlib.import_module(_REJECTION), "gather_draft_sampled") else {}) | {
        f"{_REJECTION}:_flatten_sampled_kernel": _Kernel(drafts.flatten_sampled),
        f"{_RUNNER}.input_batch:expand_idx_mapping": drafts.expand_idx_mapping,
        f"{_RUNNER}.buffer_utils:StagedWriteTensor.stage_write": tables.write_now,
        f"{_RUNNER}.buffer_utils:StagedWriteTensor.stage_write_elem": tables.write_element_now,
        f"{_RUNNER}.block_table:BlockTables.gather_block_tables": tables.gather_block_tables,
        f"{_RUNNER}.block_table:BlockTables.compute_slot_mappings": tables.compute_slot_mappings,
        f"{_RUNNER}.input_batch:prepare_prefill_inputs": batch.prepare_prefill_inputs,
        f"{_RUNNER}.input_batch:prepare_pos_seq_lens": batch.prepare_pos_seq_lens,
        f"{_RUNNER}.input_batch:combine_sampled_and_draft_tokens": batch.combine_sampled_and_draft_tokens,
        f"{_RUNNER}.input_batch:get_num_sampled_and_rejected": batch.get_num_sampled_and_rejected,
        f"{_RUNNER}.input_batch:post_update": batch.post_update,
        f"{_RUNNER}.input_batch:post_update_num_computed_tokens": batch.post_update_num_computed_tokens,
        axes: batch.prepare_axis_positions_by_count if by_count else batch.prepare_axis_positions,
        f"{_RUNNER}.structured_outputs:_apply_grammar_bitmask_kernel": _Kernel(logits.apply_grammar),
        f"{_RUNNER}.sample.logit_bias:apply_logit_bias": logits.apply_logit_bias,
        f"{_RUNNER}.sample.penalties:bincount": logits.count_tokens,
        f"{_RUNNER}.sample.penalties:apply_penalties": logits.apply_penalties,
        f"{_RUNNER}.sample.bad_words:apply_bad_words": logits.apply_bad_words,
        f"{_RUNNER}.sample.thinking_budget:apply_thinking_budget": logits.apply_thinking_budget,
        f"{_RUNNER}.sample.gumbel:apply_temperature": sampling.apply_temperature,
        f"{_RUNNER}.sample.min_p:apply_min_p": sampling.apply_min_p,
        "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p": sampling.apply_top_k_top_p,
        f"{_RUNNER}.sample.gumbel:gumbel_sample": sampling.sample,
        f"{_RUNNER}.sample.logprob:compute_token_logprobs": logprobs.compute_token_logprobs,
        f"{_RUNNER}.sample.logprob:_ranks_kernel": _Kernel(logprobs.rank_tokens),
        f"{_RUNNER}.sample.logprob:_fill_logprob_token_ids_kernel": _Kernel(logprobs.choose_reported_tokens),
        f"{_RUNNER}.sample.prompt_logprob:get_prompt_logprobs_token_ids": logprobs.next_prompt_tokens,
        f"{_RUNNER}.metrics.logits:get_num_nans": logprobs.count_nans,
    }


def _replace(target: str, replacement: Any) -> None:
    owner, name = patching.locate(target)
    original = getattr(owner, name)
    theirs = _parameters(original)
    ours = _parameters(replacement)
    # Newer versions append parameters, so an older one has a prefix of ours.
    if theirs != ours[: len(theirs)]:
        raise RuntimeError(
            f"ATOM cannot run in this vLLM: {target} takes {theirs}, where {ours} was expected. "
            "Install a released version of vLLM, or set ATOM_DISABLE_VLLM_PLUGIN=1."
        )
    setattr(owner, name, replacement)
    if isinstance(owner, ModuleType):
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(_RUNNER) and vars(module).get(name) is original:
                setattr(module, name, replacement)


def _parameters(function: Any) -> list[str]:
    while hasattr(function, "fn"):
        function = function.fn
    return list(inspect.signature(function).parameters)
