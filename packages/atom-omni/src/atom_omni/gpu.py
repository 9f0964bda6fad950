"""With ATOM_GPU=1: the core's MoE on omni's own platform. Everything else stays omni's."""

from typing import Any

from atom_core.hosting import patching
from atom_omni import hidream, moe, patches
from atom_omni.log import logger
from atom_omni.moe_runner import prepare as prepare_moe_runner


def install(platform: type) -> None:
    hooks = f"{platform.__module__}:{platform.__name__}"
    patching.wrap(f"{hooks}.prepare_diffusion_op_runtime", _prepare)
    patching.wrap(f"{hooks}.register_additional_diffusion_fused_moe_hooks", _hook)
    patching.wrap(f"{hooks}.reset_diffusion_fused_moe_forward_context", _reset)
    patching.wrap("vllm_omni.diffusion.worker.diffusion_model_runner:DiffusionModelRunner.load_model", _load)
    patches.announce_experts()


def _prepare(original: Any, platform: type, op_name: str, *args: Any, **kwargs: Any) -> None:
    original(platform, op_name, *args, **kwargs)
    if op_name == "fused_moe":
        logger.info("ATOM is running this pipeline's MoE.")
        prepare_moe_runner()


def _hook(original: Any, platform: type, moe_runner: Any) -> None:
    moe_runner.register_forward_pre_hook(moe.pre_forward, with_kwargs=True)


def _reset(original: Any, platform: type) -> None:
    moe.reset()


def _load(load_model: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    load_model(runner, *args, **kwargs)
    if runner.pipeline is not None:
        hidream.adopt(runner.pipeline)
