"""Omni's diffusion model runner, on a CPU."""

from typing import Any

from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner

from atom_core import backbone
from atom_core.errors import UnsupportedError
from atom_core.settings import Settings
from atom_omni import acceleration, hidream, patches, results
from atom_omni.components import Components
from atom_omni.direct_mmap import watch
from atom_omni.kernels import kernels_on
from atom_omni.log import logger
from atom_omni.serving import corrections, steps
from atom_omni.weights import loading


class AtomModelRunner(DiffusionModelRunner):
    """Loads omni's own pipeline, and hands its heavy layers to the core."""

    inspector: results.Inspector | None = None
    corrected: corrections.Corrections | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if Settings.from_environment().quantize and loading.is_offloaded(self.od_config):
            raise UnsupportedError(
                "ATOM_QUANTIZE does not go with offloading, which would move the weights it replaces. "
                "Unset it, or start without offloading."
            )
        patches.apply()
        backbone.select(backbone.Backbone("omni"))
        corrections.before_loading(self.od_config)
        loading.take_declared_format(self.od_config)
        mapped_before = watch.mappings()
        super().load_model(*args, **kwargs)
        if self.pipeline is not None:
            self.corrected = corrections.apply(self.pipeline, self.od_config)
            steps.watch(self.pipeline, self.od_config)
            hidream.adopt(self.pipeline)
            num_layers = acceleration.accelerate(
                Components.of(self.pipeline),
                self.od_config.dtype,
                is_offloaded=loading.is_offloaded(self.od_config),
                num_ranks=self.od_config.parallel_config.world_size,
            )
            files = watch.MappedWeights(watch.mappings() - mapped_before)
            self.inspector = results.Inspector(self.pipeline, files, self.od_config.dtype)
            logger.info("ATOM is serving %s, with %d layers", type(self.pipeline).__name__, num_layers)
            logger.info("ATOM kernels: %s, in %s", kernels_on(self.device).describe(), self.od_config.dtype)


patches.apply_to_runner(AtomModelRunner)
