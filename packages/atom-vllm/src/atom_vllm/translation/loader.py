"""Loads through the core's plan, in place of vLLM's loaders."""

from typing import Any

from torch import nn
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import get_model_architecture

from atom_core import backbone, registry
from atom_core.hosting.loader import load_checkpoint
from atom_core.settings import Settings
from atom_vllm.log import logger
from atom_vllm.names import model_class_name
from atom_vllm.translation import model as models
from atom_vllm.translation.checkpoint import source_of, speculation_of
from atom_vllm.translation.model import AtomModel


class AtomLoader(BaseModelLoader):
    """Builds the model on the meta device, and binds it to the mapped checkpoint or to random weights."""

    def download_model(self, model_config: Any) -> None:
        source_of(model_config, self.load_config).folder()

    def load_weights(self, model: AtomModel, model_config: Any) -> None:
        source_of(model_config, self.load_config).load(model.core)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model_class, architecture = get_model_architecture(model_config)
        if on_gpu := Settings.from_environment().gpu:  # where vLLM's registry is left as it is
            model_class = getattr(models, model_class_name(registry.find([architecture])))
        if not issubclass(model_class, AtomModel):
            raise RuntimeError(
                f"{architecture} resolved to {model_class}, not to ATOM's model. "
                "Leave the plugin that replaced it out of VLLM_PLUGINS."
            )
        if model_config.runner_type == "pooling":  # in place of what vLLM makes of a decoder
            model_class = models.PoolingModel
        model: AtomModel = model_class(vllm_config=vllm_config, prefix=prefix)
        source = source_of(model_config, self.load_config)
        speculation = speculation_of(vllm_config)
        model.speculator = load_checkpoint(
            source, model.core, backbone.current(), speculation, logger=logger, on_gpu=on_gpu
        )
        return model.eval()
