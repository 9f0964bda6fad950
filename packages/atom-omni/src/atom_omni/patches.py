"""Every change that ATOM makes to omni itself, where it has no extension point.

Each patch is idempotent and raises if its target has moved. All supported versions need it.
"""

import sys
from collections.abc import Callable
from typing import Any

from atom_core.hosting import patching
from atom_core.settings import Settings
from atom_omni.log import logger

_DIFFUSION = "vllm_omni.diffusion"
_SERVER = "vllm_omni.entrypoints.openai"
_NPU_BRIDGE = "vllm_omni.platforms.npu.layers.fused_moe"


def apply() -> None:
    """On a CPU."""
    patching.wrap(f"{_DIFFUSION}.worker.diffusion_worker:WorkerProc._async_output_loop", _send_outputs)
    _attend_to_requests()
    _announce_experts()
    _offer_direct_mmap()
    _read_weights()


def apply_to_runner(runner: type) -> None:
    """On ATOM's subclass. Overrides would be passed over in silence if omni renamed these."""
    from atom_omni import results
    from atom_omni.serving import worker

    patching.wrap(_method(runner, "_execute_request_list"), worker.run_batch)
    patching.wrap(_method(runner, "_execute_request_list"), results.begin_batch)
    patching.wrap(_method(runner, "execute_stepwise"), results.begin_batch)
    patching.wrap(_method(runner, "_prepare_output_for_transport"), results.inspect)


def apply_on_gpu(platform: type) -> None:
    """With ATOM_GPU=1. The platform and the runner are omni's own, so ATOM's hooks have to be added to them."""
    from atom_omni import gpu

    patching.wrap(_method(platform, "prepare_diffusion_op_runtime"), gpu.prepare)
    patching.wrap(_method(platform, "register_additional_diffusion_fused_moe_hooks"), gpu.register_hooks)
    patching.wrap(_method(platform, "reset_diffusion_fused_moe_forward_context"), gpu.reset)
    patching.wrap(f"{_DIFFUSION}.worker.diffusion_model_runner:DiffusionModelRunner.load_model", gpu.load_model)
    _announce_experts()
    _offer_direct_mmap()


def apply_on_npu(platform: type) -> None:
    """Importing omni's bridge to vllm-ascend needs the device's libraries, so that waits for the first MoE layer."""
    patching.wrap(_method(platform, "prepare_diffusion_op_runtime"), _complete_npu_bridge)
    if Settings.from_environment().gpu:
        _offer_direct_mmap()


def _method(owner: type, name: str) -> str:
    return f"{owner.__module__}:{owner.__name__}.{name}"


def _attend_to_requests() -> None:
    from atom_omni.serving import engine, pipelines

    patching.wrap(f"{_DIFFUSION}.data:OmniDiffusionConfig.enrich_config", pipelines.choose_back_end)
    patching.wrap(f"{_DIFFUSION}.diffusion_engine:DiffusionEngine._dummy_run", engine.start)
    patching.wrap(f"{_DIFFUSION}.diffusion_engine:DiffusionEngine._prepare_request_for_admission", engine.admit)
    if f"{_SERVER}.api_server" in sys.modules:  # a server imports it before it starts its engine
        from atom_omni.serving import server

        videos = f"{_SERVER}.serving_video:OmniOpenAIServingVideo"
        patching.wrap(f"{videos}._resolve_default_sampling_params", server.leave_frames_unset)
        patching.wrap(f"{videos}._run_generation", server.report_progress)
        server.cancel_on_disconnect()


def _offer_direct_mmap() -> None:
    """Omni's own list of direct-mmap adapters for it is closed."""
    from atom_omni.direct_mmap import preflight

    patching.wrap(f"{_DIFFUSION}.model_loader.diffusers_loader:build_checkpoint_mmap_plan", preflight.plan)


def _read_weights() -> None:
    from atom_omni.weights import loading, lora

    loader = f"{_DIFFUSION}.model_loader.diffusers_loader:DiffusersPipelineLoader"
    adapter = f"{_DIFFUSION}.models.diffusers_adapter.pipeline_diffusers_adapter:DiffusersAdapterPipeline"
    patching.wrap(f"{loader}.load_weights", loading.load_weights)
    patching.wrap(f"{loader}._get_weights_iterator", loading.read_source)
    patching.wrap(f"{adapter}._load_pipeline_from_pretrained", loading.load_diffusers)
    patching.wrap(f"{_DIFFUSION}.lora.manager:DiffusionLoRAManager.set_active_adapter", lora.activate)


def _announce_experts() -> None:
    from atom_omni import hidream

    patching.wrap(f"{_DIFFUSION}.worker.diffusion_worker:create_diffusion_vllm_config", hidream.announce_experts)


def _complete_npu_bridge(prepare: Callable[..., None], platform: type, op_name: str, *args: Any, **kwargs: Any) -> None:
    from atom_omni import ascend

    prepare(platform, op_name, *args, **kwargs)
    if op_name == "fused_moe":
        patching.wrap(f"{_NPU_BRIDGE}:fused_moe_forward_context_pre_hook", ascend.pre_forward)
        patching.wrap(f"{_NPU_BRIDGE}:reset_fused_moe_forward_context", ascend.reset)


def _send_outputs(original: Any, worker: Any) -> None:
    """Omni's loop opens a GPU stream, and dies without one. The executor names its class, so no subclass would run."""
    from vllm_omni.diffusion.worker import diffusion_worker as omni

    for output, identity, _ in iter(worker._async_output_queue.get, None):
        reply = {"kind": omni.AsyncOutputKind.OUTPUT_READY, "async_output_id": identity}
        try:
            omni.pack_diffusion_output_shm(output)
            worker._enqueue_result(omni.AsyncDiffusionOutput(**reply, output=output))
        except Exception as error:
            logger.exception("The output %s could not be sent.", identity)
            worker._enqueue_result(omni.AsyncDiffusionOutput(**reply, error=str(error)))
        with worker._async_output_done:
            worker._async_output_pending = max(worker._async_output_pending - 1, 0)
            worker._async_output_done.notify_all()
