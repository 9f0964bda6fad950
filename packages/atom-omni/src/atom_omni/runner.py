"""Omni's diffusion model runner, on a CPU."""

from typing import Any

from vllm_omni.diffusion.offloader.config import OffloadStrategy, resolve_offload
from vllm_omni.diffusion.offloader.module_collector import ModuleDiscovery
from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner

from atom_core import backbone
from atom_core.checkpoint.sharding import Materializer
from atom_core.errors import UnsupportedError
from atom_core.settings import Settings
from atom_omni import hidream, linear, patches, results, scales
from atom_omni.direct_mmap import watch
from atom_omni.kernels import kernels_on
from atom_omni.log import logger
from atom_omni.serving import corrections, steps


class AtomModelRunner(DiffusionModelRunner):
    """Loads omni's own pipeline, and hands its heavy layers to the core."""

    inspector: results.Inspector | None = None
    corrected: corrections.Corrections | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        quantize = Settings.from_environment().quantize
        if quantize and resolve_offload(self.od_config).strategy is not OffloadStrategy.NONE:
            raise UnsupportedError(
                "ATOM_QUANTIZE does not go with offloading, which would move the weights it replaces. "
                "Unset it, or start without offloading."
            )
        patches.apply()
        backbone.select(backbone.Backbone("omni"))
        corrections.before_loading(self.od_config)
        mapped_before = watch.mappings()
        super().load_model(*args, **kwargs)
        if self.pipeline is not None:
            scales.refuse_dropped(self.od_config)
            self.corrected = corrections.apply(self.pipeline, self.od_config)
            steps.watch(self.pipeline, self.od_config)
            hidream.adopt(self.pipeline)
            layers = linear.adopt(self.pipeline)
            if quantize:
                self._quantize(layers)
            files = watch.MappedWeights(watch.mappings() - mapped_before)
            self.inspector = results.Inspector(self.pipeline, files, self.od_config.dtype)
            logger.info("ATOM is serving %s, with %d linear layers", type(self.pipeline).__name__, len(layers))
            logger.info("ATOM kernels: %s, in %s", kernels_on(self.device).describe(), self.od_config.dtype)

    def _quantize(self, layers: list[Any]) -> None:
        """Only the transformers, and not their routers."""
        kernels = kernels_on(self.device)
        materializer = Materializer(lambda weight: weight, kernels)
        modules = {
            module: name for dit in ModuleDiscovery.discover(self.pipeline).dits for name, module in dit.named_modules()
        }
        chosen = [layer for layer in layers if not modules.get(layer, ".gate").endswith(".gate")]
        with kernels.holding_threads():
            linear.quantize(chosen, materializer)
            for module in modules:
                if hasattr(module, "atom_quantize"):
                    module.atom_quantize(materializer)


patches.apply_to_runner(AtomModelRunner)
