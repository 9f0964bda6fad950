"""Every change that ATOM makes to omni itself on a CPU, where it has no extension point. Each is idempotent."""

from typing import Any

from atom_core.hosting import patching
from atom_omni.log import logger

_DIFFUSION = "vllm_omni.diffusion"


def apply() -> None:
    from atom_omni.direct_mmap import preflight

    patching.wrap(f"{_DIFFUSION}.worker.diffusion_worker:WorkerProc._async_output_loop", _send_outputs)
    announce_experts()
    # Omni's own list of direct-mmap adapters is closed.
    patching.wrap(f"{_DIFFUSION}.model_loader.diffusers_loader:build_checkpoint_mmap_plan", preflight.plan)


def announce_experts() -> None:
    patching.wrap(f"{_DIFFUSION}.worker.diffusion_worker:create_diffusion_vllm_config", _announce_experts)


def _announce_experts(create: Any, device: Any, od_config: Any) -> Any:
    """Omni makes the groups for expert parallelism only if it finds the count under another name than HiDream's."""
    if count := od_config.tf_model_config.get("num_routed_experts"):
        od_config.tf_model_config.params.setdefault("num_experts", count)
    return create(device, od_config)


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
