"""The table of ATOM's patches of vLLM, which it applies only where it serves.

Each row says what the change does. A missing essential one stops the start, and a missing optional one is a warning.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from atom_core.hosting import patching
from atom_core.hosting.patching import Patch
from atom_vllm.compat import is_command
from atom_vllm.log import logger

_RUNNER = "vllm.v1.worker.gpu"
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"
_LLM = "vllm.entrypoints.llm:LLM"
_CLIENT = "vllm.v1.engine.core_client:EngineCoreClient"

_optional = functools.partial(Patch, essential=False)


def on_cpu() -> list[Patch]:
    """The rows that ATOM applies on a CPU. Several may share a target."""
    return [*_of_arguments(), *_of_start(), *_of_inputs(), *_of_engine()]


def for_command() -> list[Patch]:
    """The rows that vLLM's own command gets as well, for a quick start."""
    from atom_core.hosting import progress
    from atom_vllm import launch, shortcuts

    return [
        Patch(f"{_ARGUMENTS}.create_engine_config", launch.prepare_to_fork, "makes forking safe"),
        _optional(
            "vllm.entrypoints.launchers.launcher:create_server_socket",
            launch.keep_from_children,
            "frees the port when the front end dies",
        ),
        _optional(
            "vllm.config.model:ModelConfig._verify_quantization",
            shortcuts.verify_only_if_quantized,
            "imports no quantizer that is not asked for",
        ),
        _optional("vllm.tokenizers.hf:get_cached_tokenizer", shortcuts.share_vocabulary, "copies tokenizers quickly"),
        progress.PATCH,
    ]


@functools.cache
def apply_to_config() -> None:
    """On a CPU, in every process."""
    from atom_vllm.guards import renderers

    patching.apply(on_cpu(), logger)
    if is_command():
        patching.apply(for_command(), logger)
    renderers.register()


def apply_on_gpu(platform: type) -> None:
    """With ATOM_GPU=1, in every process."""
    patching.apply([*_of_gpu(platform), *_of_engine()], logger)


@functools.cache
def apply_to_runner() -> None:
    """On a GPU, in a process that loads ATOM's model."""
    patching.apply(_of_runner(), logger)


def _of_arguments() -> Iterator[Patch]:
    from huggingface_hub import constants

    from atom_vllm.guards import arguments

    if constants.HF_HUB_OFFLINE:  # vLLM calls it only then
        yield _optional("vllm.engine.arg_utils:get_model_path", arguments.keep_tagged_name, "keeps a GGUF model's tag")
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
        embedding_requests.adjust_cohere_inputs,
        "gives a text the prompt that its request names",
    )
    yield Patch(f"{_INPUTS}.assign_request_id", admission.admit_parser_options, "checks a chat template's options")
    yield _optional("vllm.exceptions:VLLMValidationError.__init__", admission.reword, "advises no refused flag")
    yield Patch(
        "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
        routes.require_tool_parser,
        "refuses tools without a parser on every route",
    )


def _of_engine() -> Iterator[Patch]:
    """What keeps one request or call from harming others. Each leaves an engine with vLLM's own model as it is."""
    from atom_vllm import failures, scheduler
    from atom_vllm.guards import admission, controls, routes

    # The platform's own hook for requests is told neither the engine nor the finished request.
    yield Patch(f"{_INPUTS}.process_inputs", admission.admit, "checks each request")
    yield Patch(
        "vllm.config.scheduler:SchedulerConfig.get_scheduler_cls", scheduler.extend_class, "adds ATOM's scheduler"
    )
    yield Patch(
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        failures.raise_to_clients,
        "tells a client why its request failed",
    )
    for method in ("_run_engine", "_run_tiling_engine"):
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
    yield Patch(f"{_RUNNER}.spec_decode.rejection_sampler:RejectionSampler._verify", failures.watch_verifier, finds)
    yield Patch(f"{_RUNNER}.model_runner:GPUModelRunner.sample_tokens", failures.watch_step, finds)
    yield Patch(f"{_RUNNER}.async_utils:AsyncOutput.get_output", failures.find_causes, finds)


def _if_present(*patches: Patch) -> Iterator[Patch]:
    """For what only some releases have. The others need no such change."""
    return (patch for patch in patches if patching.exists(patch.target))


def _wrap_with_importers(target: str, wrapper: Callable[..., Any]) -> None:
    """Modules that have imported the function by name would otherwise keep the original."""
    original = patching.find(target)
    patching.wrap(target, wrapper)
    owner, name = patching.locate(target)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and vars(module).get(name) is original:
            setattr(module, name, getattr(owner, name))
