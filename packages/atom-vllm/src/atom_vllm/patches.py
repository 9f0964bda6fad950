"""The table of ATOM's patches of vLLM, which it applies only where it serves. Some subjects bring their own rows.

Each row says what the change does. A missing essential one stops the start, and a missing optional one is a warning.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from atom_core.hosting import patching, releases
from atom_core.hosting.patching import Patch
from atom_vllm.log import logger

_RUNNER = "vllm.v1.worker.gpu"
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"
_LLM = "vllm.entrypoints.llm:LLM"

_optional = functools.partial(Patch, essential=False)


@functools.cache
def apply_to_config() -> None:
    """On a CPU, in every process."""
    patching.apply([*_of_arguments(), *_of_start(), *_of_inputs(), *_of_engine()], logger)


def apply_on_gpu(platform: type) -> None:
    """With ATOM_GPU=1, in every process."""
    patching.apply([*_of_gpu(platform), *_of_engine()], logger)


@functools.cache
def apply_to_runner() -> None:
    """On a GPU, in a process that loads ATOM's model."""
    patching.apply(_of_runner(), logger)


def _of_arguments() -> Iterator[Patch]:
    from atom_vllm.guards import arguments
    from atom_vllm.translation import gguf

    yield Patch("vllm.config.model:get_config", arguments.screen_config, "lets the core judge config.json first")
    yield Patch(f"{_ARGUMENTS}.create_engine_config", arguments.screen_arguments, "refuses unsupported options")
    for method in ("create_engine_config", "create_model_config"):
        yield _optional(f"{_ARGUMENTS}.{method}", gguf.substitute_folder, "lets vLLM start from a GGUF file")
    yield Patch(f"{_ARGUMENTS}.create_speculative_config", arguments.screen_speculation, "hands drafts to the core")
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
    for module in ("vllm.distributed.utils", "torch.distributed.rendezvous"):
        yield Patch(f"{module}:TCPStore", loopback.Store, "keeps a rendezvous on loopback", install=patching.assign)
    yield Patch(
        "vllm.v1.engine.utils:launch_core_engines",
        launch.launch_engines,
        "keeps ranks on loopback, and shows their refusals",
        install=_wrap_with_importers,
    )
    planning = "vllm.v1.core.kv_cache_planning"
    module = planning if importlib.util.find_spec(planning) else "vllm.v1.core.kv_cache_utils"
    yield _optional(f"{module}:_check_enough_kv_cache_memory", launch.refuse_small_cache, "advises on a small cache")


def _of_inputs() -> Iterator[Patch]:
    from atom_core.hosting import chat_templates
    from atom_vllm.guards import admission

    yield from chat_templates.PATCHES
    renderer = "vllm.renderers.base:BaseRenderer"
    yield Patch(f"{_INPUTS}.assign_request_id", admission.admit_parser_options, "checks a chat template's options")
    yield _optional("vllm.exceptions:VLLMValidationError.__init__", admission.reword, "advises no refused flag")
    yield _optional(f"{renderer}._process_embeds", admission.refuse_embeddings, "refuses prompt embeddings by name")
    for target in (f"{renderer}._process_multimodal", "vllm.multimodal.media.connector:MediaConnector._load_data_url"):
        yield _optional(target, admission.read_media, "gives a bad image the status 400")
    yield from _of_routes()


def _of_routes() -> Iterator[Patch]:
    from atom_vllm.guards import routes

    # Not on vLLM's app itself, which every process would then have to import.
    yield Patch("fastapi:FastAPI.build_middleware_stack", routes.build_app, "bounds what a batch of prompts returns")
    yield Patch(
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
        routes.require_tool_parser,
        "refuses tools without a parser on every route",
    )
    yield Patch(
        "vllm.entrypoints.openai.chat_completion.batch_serving:OpenAIServingChatBatch.render_batch_chat_request",
        routes.refuse_batched_tools,
        "refuses tools in a batch of chats",
    )


def _of_engine() -> Iterator[Patch]:
    """What keeps one request or call from harming others. Each leaves an engine with vLLM's own model as it is."""
    from atom_vllm import failures, scheduler
    from atom_vllm.guards import admission, controls, embedding_requests

    yield from embedding_requests.PATCHES
    # The platform's own hook for requests is told neither the engine nor the finished request.
    yield Patch(f"{_INPUTS}.process_inputs", admission.admit, "checks each request")
    yield _optional(f"{_INPUTS}._validate_lora", admission.check_lora, "names the flag that LoRA needs")
    yield Patch(
        "vllm.config.scheduler:SchedulerConfig.get_scheduler_cls", scheduler.extend_class, "adds ATOM's scheduler"
    )
    yield Patch(
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        failures.raise_to_clients,
        "tells a client why its request failed",
    )
    for loop in ("_run_engine", "_run_tiling_engine"):
        yield Patch(f"{_LLM}.{loop}", failures.raise_to_caller, "raises for a prompt that failed")
    yield _optional(
        "vllm.entrypoints.openai.models.serving:OpenAIServingModels.load_lora_adapter",
        controls.load_lora,
        "gives a LoRA adapter that does not fit the status 400",
    )
    for method in ("encode", "score"):
        yield _optional(f"{_LLM}.{method}", controls.pool, "names the flag that pooling needs")
    for engine in ("vllm.v1.engine.llm_engine:LLMEngine", "vllm.v1.engine.async_llm:AsyncLLM"):
        yield Patch(f"{engine}.sleep", controls.sleep, "refuses to release the weights")
        yield Patch(f"{engine}.collective_rpc", controls.call_workers, "refuses to change the weights")
        yield Patch(f"{engine}.add_lora", controls.add_lora, "checks a LoRA adapter before a worker loads it")
        for method in ("remove_lora", "pin_lora"):
            yield _optional(f"{engine}.{method}", controls.change_lora, "names the flag that LoRA needs")
        if releases.VLLM.expects(release := f"{engine}.release_kv_cache_memory"):
            yield Patch(release, controls.release, "refuses to release the cache")


def _of_gpu(platform: type) -> Iterator[Patch]:
    from atom_core.parallel import amd
    from atom_vllm import gpu
    from atom_vllm.guards import arguments

    defaults = f"{platform.__module__}:{platform.__name__}.apply_config_platform_defaults"
    yield Patch("vllm.config.model:get_config", arguments.note_config, "keeps config.json for the core")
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


def _if_present(*patches: Patch) -> Iterator[Patch]:
    """For what only some releases have. The others need no such change."""
    return (patch for patch in patches if patching.exists(patch.target))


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
