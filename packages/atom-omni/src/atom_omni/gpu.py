"""With ATOM_GPU=1: the core's MoE on omni's own platform. Everything else stays omni's."""

from typing import Any

from atom_omni import hidream, moe
from atom_omni.log import logger
from atom_omni.moe_runner import prepare as prepare_moe_runner


def prepare(original: Any, platform: type, op_name: str, *args: Any, **kwargs: Any) -> None:
    """Wraps the platform's set-up for a layer, and puts ATOM's MoE runner in place."""
    original(platform, op_name, *args, **kwargs)
    if op_name == "fused_moe":
        logger.info("ATOM is running this pipeline's MoE.")
        prepare_moe_runner()


def register_hooks(original: Any, platform: type, moe_runner: Any) -> None:
    """Replaces the platform's hooks on a MoE layer."""
    moe_runner.register_forward_pre_hook(moe.pre_forward, with_kwargs=True)


def reset(original: Any, platform: type) -> None:
    """Replaces the platform's reset of the token bounds."""
    moe.reset()


def load_model(original: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the loading of a pipeline, and takes over a MoE that calls none of the hooks."""
    original(runner, *args, **kwargs)
    if runner.pipeline is not None:
        hidream.adopt(runner.pipeline)
