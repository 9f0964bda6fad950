"""Puts ATOM's loader into vLLM's registry, for its own runner on a GPU. Importing this does so."""

from typing import Any

from torch import nn
from vllm.model_executor.model_loader import register_model_loader

from atom_vllm import patches
from atom_vllm.translation.checkpoint import MAPPED, RANDOM
from atom_vllm.translation.loader import AtomLoader


class PatchingLoader(AtomLoader):
    """Patches the runner first. On a GPU, nothing earlier tells a worker that its model is ATOM's."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        patches.apply_to_runner()
        return super().load_model(vllm_config, model_config, prefix)


for _load_format in (MAPPED, RANDOM):
    register_model_loader(_load_format)(PatchingLoader)
