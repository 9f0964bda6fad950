"""A loaded model of transformers', with parts of it swapped for ATOM's ops."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.context import Context
from atom_core.runtime.step import Step
from atom_core.transformers_backend import attention
from atom_core.transformers_backend.attention_block import Angles, Block, Embeddings
from atom_core.transformers_backend.modules import Forwards, MakeMatrix, ModuleSwaps
from atom_core.transformers_backend.replayed import Replayed

ATTENTION = "attention and positions"
OUTPUT_LAYER = "output layer"


class SwappedModel:
    """`caches` has one for each layer, and so has `blocks` unless it is empty. The model is untouched until `apply`."""

    def __init__(
        self,
        model: Any,
        context: Context,
        caches: Sequence[PagedCache],
        blocks: Sequence[Block],
        make_matrix: MakeMatrix,
    ) -> None:
        modules = ModuleSwaps(model, context, make_matrix)
        self._model = model
        self._context = context
        self._caches = caches
        self._matrices = modules.matrices
        self._angles = Angles(context.buffers.new(torch.float32))
        self._attention = [Replayed(context, cache.query_heads, cache.spec.widths[1]) for cache in caches]
        self._blocks = [Replayed(context, len(self._matrices[block.output_projection].weight)) for block in blocks]
        block_forwards: Forwards = {
            block.module: partial(self._run_block, layer, block) for layer, block in enumerate(blocks)
        }
        self.swaps: dict[str, Forwards] = {
            "linear layers": modules.linear_layers,
            "norms": modules.norms,
            "MLPs": modules.mlps,
            "experts": modules.experts,
            ATTENTION: {},  # it goes through transformers' attention interface
            "attention modules": block_forwards,
            OUTPUT_LAYER: modules.output_layer,
        }
        """The new forward passes, under the name that an error gives each kind."""

    def apply(self, names: Collection[str]) -> None:
        """Makes these swaps, and undoes the others."""
        for forwards in self.swaps.values():
            for module in forwards:
                vars(module).pop("forward", None)
        for name in names:
            for module, forward in self.swaps[name].items():
                module.forward = forward
        self._model.set_attn_implementation(attention.IMPLEMENTATION if ATTENTION in names else "eager")

    def forget_caches(self) -> None:
        """Once the caches have other memory."""
        for replayed in (*self._attention, *self._blocks):
            replayed.clear()

    def hidden_states(self, token_ids: Tensor, positions: Tensor, step: Step) -> Tensor:
        """[tokens, hidden_size], from the decoder alone."""
        self._step = step
        with attention.attending(self._attend):
            output = attention.run_decoder(self._model, token_ids, positions)
        self._output_class = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The whole model's forward pass, with its decoder skipped, since many models go on to scale their logits."""
        decoder = self._model.get_decoder()
        decoder.forward = lambda *args, **kwargs: self._output_class(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self._model(input_ids=torch.zeros(1, len(hidden), dtype=torch.int64)).logits[0]
        finally:
            del decoder.forward
        return logits.float()

    def logits_in_one_call(self, token_ids: Tensor, positions: Tensor, step: Step) -> Tensor:
        """As `hidden_states` and then `logits`, but with the model itself calling its decoder."""
        self._step = step
        with attention.attending(self._attend):
            output = self._model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False)
        logits: Tensor = output.logits[0]
        return logits

    def _run_block(
        self, layer: int, block: Block, hidden_states: Tensor, position_embeddings: Embeddings, **options: Any
    ) -> tuple[Tensor, None]:
        attention.require_no_mask(options.get("attention_mask"))
        cache = self._caches[layer]
        plan = self._step.plans[cache.name]
        op = partial(block.run, self._matrices, cache, self._step, self._angles(position_embeddings))
        return self._blocks[layer](op, hidden_states, key=(plan, plan.launch_shape())), None

    def _attend(self, call: attention.Call) -> Tensor:
        attention.require_no_mask(call.mask)
        step = self._step
        cache = self._caches[call.layer]

        def attend(out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
            plan = cache.write(step, keys, values)
            key_cache, value_cache = cache.tensors
            kernels = self._context.kernels
            kernels.attention(out, queries, key_cache, value_cache, plan, call.scale, call.sinks, call.soft_cap)

        plan = step.plans[cache.name]
        key = (plan, plan.launch_shape())
        return self._attention[call.layer](attend, call.queries, call.keys, call.values, key=key)
