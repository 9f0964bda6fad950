"""Loads through the core's plan, in place of SGLang's loaders."""

import os
from typing import Any

import torch
from sglang.srt.model_loader.loader import BaseModelLoader

from atom_core import backbone
from atom_core.errors import UnavailableError
from atom_core.hosting import startup
from atom_core.hosting.loader import load_checkpoint
from atom_sglang.log import logger
from atom_sglang.names import SERVING
from atom_sglang.translation import checkpoint, ranks


class AtomLoader(BaseModelLoader):
    """Builds the model on the meta device, and binds it to the mapped checkpoint or to random weights."""

    def download_model(self, model_config: Any) -> None:
        model_config.atom_source.folder()

    def load_model(self, *, model_config: Any, device_config: Any) -> torch.nn.Module:
        from sglang.srt.arg_groups.model_override_base import resolving_view
        from sglang.srt.layers.moe.utils import resolve_shared_experts_config
        from sglang.srt.model_loader.utils import get_model_architecture
        from sglang.srt.runtime_context import get_server_args

        from atom_sglang.translation.model import AtomModel

        model_class, architecture = get_model_architecture(model_config)
        if not issubclass(model_class, AtomModel):
            raise UnavailableError(
                f"{architecture} resolved to {model_class}, not to ATOM's model. Remove the plugin that replaced it."
            )
        on_gpu = SERVING in os.environ
        groups = ranks.running(on_gpu)
        if not on_gpu:
            ranks.claim_share()
            startup.claim_threads()
            # Some of SGLang's helpers would keep the first request that needs them waiting for a compiler.
            torch.compiler.set_stance("force_eager")

        selected = backbone.select(checkpoint.backbone_of(resolving_view(get_server_args()), model_config, groups))
        core = checkpoint.build(selected, model_config)
        speculator = load_checkpoint(
            model_config.atom_source, core, selected, model_config.atom_speculation, logger=logger, on_gpu=on_gpu
        )
        model: AtomModel = model_class(core, model_config.hf_text_config, model_config.atom_pooling)
        model.speculator = speculator
        model.shared_experts_config = resolve_shared_experts_config(model_class, model_config.hf_config, None)
        return model.eval()
