from typing import Any

from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner

from atom_core import backbone
from atom_omni import hidream, linear, patches
from atom_omni.kernels import kernels_on
from atom_omni.log import logger


class AtomModelRunner(DiffusionModelRunner):
    """Loads omni's own pipeline, and hands its heavy layers to the core."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        patches.apply()
        backbone.select(backbone.Backbone("omni"))
        super().load_model(*args, **kwargs)
        if self.pipeline is not None:
            hidream.adopt(self.pipeline)
            layers = linear.adopt(self.pipeline)
            logger.info("ATOM is serving %s, with %d linear layers", type(self.pipeline).__name__, layers)
            logger.info("ATOM kernels: %s, in %s", kernels_on(self.device).describe(), self.od_config.dtype)
