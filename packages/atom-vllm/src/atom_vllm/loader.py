"""Loads through the core's plan, in place of vLLM's loaders. Importing this registers it."""

from typing import Any

from torch import nn
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture

from atom_vllm.checkpoint import MAPPED, RANDOM, source_of
from atom_vllm.model import AtomModel


class AtomLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        source_of(model_config, self.load_config).folder()

    def load_weights(self, model: AtomModel, model_config: Any) -> None:
        source_of(model_config, self.load_config).load(model.core)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model_class, architecture = get_model_architecture(model_config)
        if not issubclass(model_class, AtomModel):
            raise RuntimeError(
                f"{architecture} resolved to {model_class}, not to ATOM's model. Did a plugin replace it?"
            )
        model: AtomModel = model_class(vllm_config=vllm_config, prefix=prefix)
        self.load_weights(model, model_config)
        return model.eval()


for _load_format in (MAPPED, RANDOM):
    register_model_loader(_load_format)(AtomLoader)
