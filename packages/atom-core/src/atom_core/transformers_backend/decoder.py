"""A decoder of transformers', which runs on ATOM's caches."""

from typing import Any

import torch
from torch import Tensor, nn

from atom_core.checkpoint.sharding import Materializer
from atom_core.layers.context import Context
from atom_core.runtime.step import Step
from atom_core.transformers_backend import attention, probes
from atom_core.transformers_backend.attention_block import find_blocks
from atom_core.transformers_backend.check import check_swaps
from atom_core.transformers_backend.loading import TransformersModule
from atom_core.transformers_backend.swaps import SwappedModel


class TransformersDecoder(TransformersModule):
    """`model_class` is a decoder with its output layer."""

    attn_implementation = attention.IMPLEMENTATION

    def __init__(self, model_class: Any, hf_config: Any, context: Context) -> None:
        super().__init__(model_class, hf_config, context)
        attention.register()
        probes.register()
        self._swapped: SwappedModel | None = None
        with self._refusing():
            if not model_class._supports_attention_backend:
                raise NotImplementedError("it does not use transformers' attention interface")
            with torch.device("meta"):
                # This form of the experts reads no data.
                outline = self._from_config(probes.IMPLEMENTATION, experts_implementation="batched_mm")
            _skip_padding_warning(outline)
            self._layers = probes.attention_layers(outline)
        self.num_parameters = outline.num_parameters()
        self._caches = [layer.new_cache(context) for layer in self._layers]
        self.caches = nn.ModuleList(self._caches)

    def forget_caches(self) -> None:
        """Once the host has bound others."""
        if self._swapped:
            self._swapped.forget_caches()

    def shard(self, materializer: Materializer) -> None:
        model = self._bound_model()
        _skip_padding_warning(model)
        with self._refusing():
            blocks = find_blocks(model, self.context.kernels)
            check_swaps(model, self._layers, blocks, self.context)
        with self.context.kernels.holding_threads():  # only now, since the check needs torch's threads
            self._swapped = SwappedModel(model, self.context, self._caches, blocks, materializer.matrix)
            self._swapped.apply(self._swapped.swaps)

    def forward(self, token_ids: Tensor, positions: Tensor, step: Step) -> Tensor:
        assert self._swapped
        return self._swapped.hidden_states(token_ids, positions, step)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._swapped
        return self._swapped.logits(hidden)


def _skip_padding_warning(model: Any) -> None:
    """The warning reads the token ids, which an outline lacks. A padding token in a prompt is a token like any."""
    model.get_decoder().warn_if_padding_and_no_attention_mask = lambda *args, **kwargs: None
