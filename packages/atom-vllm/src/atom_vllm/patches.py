"""The table of ATOM's patches of vLLM, which it applies only where it serves. Some subjects bring their own rows.

Each row says what the change does. A missing essential one stops the start, and a missing optional one is a warning.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from atom_core.hosting import patching
from atom_core.hosting.patching import MovedError, Patch
from atom_vllm.log import logger

_RUNNER = "vllm.v1.worker.gpu"
_REJECTION = f"{_RUNNER}.spec_decode.rejection_sampler"
_PROMPT_LOGPROBS = f"{_RUNNER}.sample.prompt_logprob"
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_LLM = "vllm.entrypoints.llm:LLM"
_CLIENT = "vllm.v1.engine.core_client:EngineCoreClient"

_optional = functools.partial(Patch, essential=False)


def on_cpu() -> list[Patch]:
    """The rows that ATOM applies on a CPU. Several may share a target."""
    return [*_of_arguments(), *_of_start(), *_of_inputs(), *_of_scheduler(), *_of_engine()]


@functools.cache
def apply_to_config() -> None:
    """On a CPU, in every process."""
    from atom_vllm.guards import renderers

    patching.apply(on_cpu(), logger)
    renderers.register()


def apply_on_gpu(platform: type) -> None:
    """With ATOM_GPU=1, in every process."""
    patching.apply([*_of_gpu(platform), *_of_engine()], logger)


@functools.cache
def apply_to_runner() -> None:
    """On any device, in a process that loads ATOM's model."""
    patching.apply(_of_runner(), logger)


@functools.cache
def apply_to_worker() -> None:
    """On a CPU, before the worker's own imports."""
    # vLLM's own stand-ins for torch's streams, events and pinned memory. Importing it installs them.
    importlib.import_module("vllm.v1.worker.cpu.shm")
    importlib.import_module(f"{_RUNNER}.model_runner")
    _complete_triton_placeholder()
    patching.apply(_of_worker(), logger)


def _of_arguments() -> Iterator[Patch]:
    from atom_vllm.guards import arguments

    yield Patch("vllm.config.model:get_config", arguments.screen_config, "lets the core judge config.json first")
    yield Patch(f"{_ARGUMENTS}.create_engine_config", arguments.screen_arguments, "refuses unsupported options")
    yield Patch(f"{_ARGUMENTS}.create_model_config", arguments.screen_model, "hands GGUF and drafts to the core")
    yield from _if_present(
        Patch("vllm.config.vllm:HAS_TRITON", True, "keeps the V2 runner without Triton", install=patching.assign),
        Patch(
            "vllm.config.vllm:VllmConfig._get_v2_model_runner_unsupported_features",
            arguments.allow_ngrams,
            "keeps the V2 runner for n-grams",
        ),
    )


def _of_start() -> Iterator[Patch]:
    from atom_core.hosting import loopback
    from atom_vllm import launch

    core = "vllm.v1.engine.core"
    yield Patch(f"{core}:EngineCore.__init__", launch.start_engine, "checks an untested release at start")
    yield Patch(
        f"{core}:EngineCoreProc.run_engine_core",
        staticmethod(launch.run_engine_core),
        "applies the patches before an engine's process starts its engine",
        install=patching.assign,
    )
    store = "torch.distributed:TCPStore.__init__"
    yield Patch(store, loopback.initialize_store, "keeps a rendezvous on loopback", install=patching.assign)
    yield Patch(
        "vllm.v1.engine.utils:launch_core_engines",
        launch.launch_engines,
        "keeps ranks on loopback, and shows their refusals",
        install=_wrap_with_importers,
    )


def _of_inputs() -> Iterator[Patch]:
    from atom_core.hosting import chat_templates
    from atom_vllm.guards import admission, embedding_requests, routes

    yield from chat_templates.PATCHES
    length = "vllm.config.model:ModelConfig.get_and_verify_max_len"
    yield Patch(length, embedding_requests.adopt_settings, "pools as the checkpoint's files say")
    yield Patch(
        "vllm.entrypoints.pooling.embed.io_processor:EmbedIOProcessor._get_request_factory_cohere_online",
        embedding_requests.choose_prompt,
        "gives a text the prompt that its request names",
    )
    yield Patch(f"{_INPUTS}.assign_request_id", admission.admit_parser_options, "checks a chat template's options")
    yield _optional("vllm.exceptions:VLLMValidationError.__init__", admission.reword, "advises no refused flag")
    yield Patch(
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
        routes.require_tool_parser,
        "refuses tools without a parser on every route",
    )


def _of_scheduler() -> Iterator[Patch]:
    from atom_vllm.translation import lora_digests, pacing, scheduling

    yield Patch(f"{_SCHEDULER}.__init__", scheduling.schedule_drafts, "schedules only the drafts that were made")
    yield Patch(f"{_SCHEDULER}._try_schedule_encoder_inputs", scheduling.stop_before_a_cut_image, "keeps images whole")
    yield Patch(f"{_SCHEDULER}.schedule", lora_digests.note_requests, "lets a request keep its LoRA adapter")
    for method, wrapper in (
        ("__init__", pacing.attach),
        ("schedule", pacing.schedule),
        ("update_from_output", pacing.time_step),
    ):
        yield _optional(f"{_SCHEDULER}.{method}", wrapper, "keeps a stream moving beside a long prompt")


def _of_engine() -> Iterator[Patch]:
    """What keeps one request or call from harming others. Each leaves an engine with vLLM's own model as it is."""
    from atom_vllm import failures
    from atom_vllm.guards import admission, controls, routes
    from atom_vllm.translation import long_context

    yield from long_context.PATCHES
    # The platform's own hook for requests is told neither the engine nor the finished request.
    yield Patch(f"{_INPUTS}.process_inputs", admission.admit, "checks each request")
    yield Patch(f"{_SCHEDULER}.update_from_output", failures.end_requests, "ends a request that has no sound answer")
    yield Patch(
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        failures.raise_to_clients,
        "tells a client why its request failed",
    )
    for method in ("_run_engine", "encode", "score"):
        yield Patch(f"{_LLM}.{method}", failures.raise_to_caller, "raises for a prompt that failed")
    for method in ("encode", "score"):
        yield _optional(f"{_LLM}.{method}", controls.pool, "names the flag or the call that pooling needs")
    # Not on vLLM's app itself, which every process would then have to import.
    yield Patch("fastapi:FastAPI.build_middleware_stack", routes.build_app, "checks each HTTP request as a whole")
    for method in ("make_client", "make_async_mp_client"):
        yield Patch(f"{_CLIENT}.{method}", controls.guard_client, "refuses to release memory or change the weights")
    # Not in the client: by then the engine has given the adapter's number away.
    for engine in ("vllm.v1.engine.llm_engine:LLMEngine", "vllm.v1.engine.async_llm:AsyncLLM"):
        yield Patch(f"{engine}.add_lora", controls.add_lora, "checks a LoRA adapter before a worker loads it")


def _of_gpu(platform: type) -> Iterator[Patch]:
    from atom_core.parallel import amd
    from atom_vllm import gpu
    from atom_vllm.guards import arguments

    defaults = f"{platform.__module__}:{platform.__name__}.apply_config_platform_defaults"
    yield Patch("vllm.config.model:get_config", arguments.screen_config, "keeps config.json for the core")
    yield Patch(defaults, gpu.offer_config, "decides whose model serves")
    yield Patch(f"{_RUNNER}.model_runner:GPUModelRunner.load_model", gpu.propose_with_the_core, "drafts in the core")
    yield Patch(
        "vllm.v1.worker.gpu_worker:Worker.determine_available_memory",
        gpu.leave_room_for_drafts,
        "leaves room for a drafter's caches",
    )
    yield Patch(
        "vllm.distributed.parallel_state:GroupCoordinator.graph_capture",
        amd.capturing,
        "lets a graph capture AITER's all-reduce",
    )


def _of_runner() -> Iterator[Patch]:
    from atom_vllm import failures

    finds = "finds logits that are not finite"
    yield Patch(f"{_RUNNER}.sample.sampler:Sampler.sample", failures.watch_sampler, finds)
    yield Patch(f"{_RUNNER}.model_runner:GPUModelRunner.sample_tokens", failures.watch_step, finds)
    yield Patch(f"{_RUNNER}.async_utils:AsyncOutput.get_output", failures.find_causes, finds)


def _of_worker() -> Iterator[Patch]:
    from atom_vllm.guards import limits
    from atom_vllm.runner_ops import wrappers

    bounds = "bounds the memory for a prompt's logits"
    yield from _if_present(
        Patch(
            "vllm.v1.worker.gpu_worker:HAS_TRITON", True, "starts the runner without Triton", install=patching.assign
        ),
        Patch(f"{_PROMPT_LOGPROBS}:CHUNK_SIZE", limits.PROMPT_ROWS, bounds, install=patching.assign),
    )
    yield Patch(f"{_PROMPT_LOGPROBS}:compute_prompt_logprobs_with_chunking", limits.score_prompt_in_pieces, bounds)
    yield _optional(f"{_RUNNER}.sample.sampler:Sampler.sample", wrappers.sample_plainly, "speeds up plain sampling")
    yield Patch(f"{_REJECTION}:rejection_sample", wrappers.verify, "verifies drafts without Triton")
    yield Patch(f"{_RUNNER}.model_runner:init_speculator", _skip, "leaves out vLLM's proposers, which need Triton")
    for target, replacement in runner_replacements().items():
        yield Patch(target, replacement, "runs the step without Triton", install=_replace)


def _if_present(*patches: Patch) -> Iterator[Patch]:
    """For what only some releases have. The others need no such change."""
    return (patch for patch in patches if patching.exists(patch.target))


def _skip(original: Any, *args: Any, **kwargs: Any) -> None:
    return None


def _complete_triton_placeholder() -> None:
    """The runner sizes some launches with a helper that vLLM's stand-in for Triton lacks."""
    from vllm.triton_utils import triton
    from vllm.utils.math_utils import next_power_of_2

    if not hasattr(triton, "next_power_of_2"):
        triton.next_power_of_2 = next_power_of_2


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
    by_count = patching.exists(axes) and "num_computed_tokens" in _parameters(patching.find(axes))
    gather = f"{_REJECTION}:gather_draft_sampled"
    return ({gather: drafts.gather_draft_sampled} if patching.exists(gather) else {}) | {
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
        f"{_PROMPT_LOGPROBS}:get_prompt_logprobs_token_ids": logprobs.next_prompt_tokens,
        f"{_RUNNER}.metrics.logits:get_num_nans": logprobs.count_nans,
    }


def _replace(target: str, replacement: Any) -> None:
    original = patching.find(target)
    theirs = _parameters(original)
    ours = _parameters(replacement)
    # Newer releases append parameters, so an older one has a prefix of ours. One that we lack may change the meaning.
    if theirs != ours[: len(theirs)]:
        raise MovedError(f"{target} takes {theirs}, where {ours} was expected")
    patching.assign(target, replacement)
    _update_importers(target, original, _RUNNER)


def _wrap_with_importers(target: str, wrapper: Callable[..., Any]) -> None:
    original = patching.find(target)
    patching.wrap(target, wrapper)
    _update_importers(target, original, "vllm.")


def _update_importers(target: str, original: Any, package: str) -> None:
    """Modules of `package` that have imported a function by name would otherwise keep the original."""
    owner, name = patching.locate(target)
    if isinstance(owner, ModuleType):
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(package) and vars(module).get(name) is original:
                setattr(module, name, getattr(owner, name))


def _parameters(function: Any) -> list[str]:
    while hasattr(function, "fn"):
        function = function.fn
    return list(inspect.signature(function).parameters)
