"""The one model class that vLLM sees, whatever the architecture.

vLLM caches what it learns from this class on disk until this file changes, so its interfaces must be decided here.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context

from atom_core import backbone
from atom_core.runtime.step import Step
from atom_vllm import checkpoint
from atom_vllm.attention import CacheLayer


class AtomModel(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.core = checkpoint.build(backbone.select(checkpoint.backbone_of(vllm_config)), vllm_config)
        layers = {name: CacheLayer(self.core, name) for name in self.core.cache_specs}
        vllm_config.compilation_config.static_forward_context.update(layers)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        context = self.core.context
        out = torch.empty(len(input_ids), self.core.hidden_size, dtype=context.dtype, device=context.device)
        self.core.model.embed_tokens(out, input_ids)
        return out

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        hidden: Tensor = self.core(Step(input_ids, positions, get_forward_context().attn_metadata, inputs_embeds))
        return hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.core.logits(hidden_states)
