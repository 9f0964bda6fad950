"""The one model class that vLLM sees, whatever the architecture.

vLLM caches what it learns from this class on disk until this file changes, so its interfaces must be decided here.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors

from atom_core import backbone
from atom_core.runtime.step import Step
from atom_vllm import checkpoint, ranks
from atom_vllm.attention import CacheLayer

_STREAM = "residual"


class AtomModel(nn.Module):
    supports_pp = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.core = checkpoint.build(
            backbone.select(checkpoint.backbone_of(vllm_config, ranks.running(vllm_config))), vllm_config
        )
        layers = {name: CacheLayer(self.core, name) for name in self.core.cache_specs}
        vllm_config.compilation_config.static_forward_context.update(layers)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        context = self.core.context
        out = torch.empty(len(input_ids), self.core.hidden_size, dtype=context.dtype, device=context.device)
        self.core.model.embed_tokens(out, input_ids)
        return out

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        return IntermediateTensors(
            {_STREAM: torch.zeros(batch_size, self.core.hidden_size, dtype=dtype, device=device)}
        )

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        context = get_forward_context()
        embeddings = inputs_embeds if intermediate_tensors is None else intermediate_tensors[_STREAM]
        across_dp = context.dp_metadata and context.dp_metadata.num_tokens_across_dp_cpu.tolist()
        # Given embeddings, vLLM leaves the ids out, and the core only counts them.
        ids = positions if input_ids is None else input_ids
        hidden = self.core(Step(ids, positions, context.attn_metadata, embeddings, across_dp))
        return hidden if self.core.context.groups.is_last_stage else IntermediateTensors({_STREAM: hidden})

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.core.logits(hidden_states)
