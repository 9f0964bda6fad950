"""Gemma 4's stack, whose layers may each have an embedding of the token, and experts beside their MLP."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Activation
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.decoder import Decoder, SandwichLayer
from atom_core.layers.embedding import Embedding, rounded_root
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


class LayerInputDecoder(Decoder):
    """Before its layers it fills their inputs, from a second table and from the tokens' embeddings."""

    def __init__(
        self, config: Config, context: Context, rope: nn.Module, new_layer: Callable[[int], nn.Module], norm: RMSNorm
    ) -> None:
        super().__init__(config, context, rope, new_layer, norm)
        context.require_one_stage("per-layer embeddings")
        vocab_size = config.integer("vocab_size")
        config.require({"vocab_size_per_layer_input": [vocab_size]})
        self.input_size = config.integer("hidden_size_per_layer_input")
        self._table_scale = rounded_root(self.input_size, context.dtype)
        all_inputs = len(self.layers) * self.input_size
        self.embed_tokens_per_layer = Embedding(context, vocab_size, all_inputs)
        self.per_layer_model_projection = Linear(config.integer("hidden_size"), all_inputs, min_bits=8)
        self.per_layer_projection_norm = RMSNorm(context, self.input_size, config.number("rms_norm_eps"))
        self._layer_inputs = context.buffers.named("layer_inputs", torch.float32)
        self._layer_embeddings = context.buffers.named("layer_embeddings")

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        kernels = self.context.kernels
        buffers = self.context.buffers
        inputs = project(self.context, self._layer_inputs, residual, self.per_layer_model_projection)
        kernels.scale(inputs, inputs, residual.shape[1] ** -0.5)
        self.per_layer_projection_norm.in_place(inputs.unflatten(1, (-1, self.input_size)))
        looked_up = self._layer_embeddings(*inputs.shape)
        self.embed_tokens_per_layer(looked_up, buffers.token_ids(len(inputs)))
        kernels.scale(inputs, looked_up, self._table_scale, addend=inputs)
        kernels.scale(inputs, inputs, 0.5**0.5)
        return super().forward(residual, positions, step)


class LayerInput(nn.Module):
    """An update from one layer's share of what `LayerInputDecoder` has made, which the residual gates."""

    def __init__(self, config: Config, context: Context, layer: int, activation: Activation) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        input_size = config.integer("hidden_size_per_layer_input")
        self.context = context
        self.activation = activation
        self.all_inputs = config.integer("num_hidden_layers") * input_size
        self.channels = slice(layer * input_size, (layer + 1) * input_size)
        self.gate = Linear(hidden_size, input_size)
        self.projection = Linear(input_size, hidden_size)
        self.norm = RMSNorm(context, hidden_size, config.number("rms_norm_eps"))
        self._layer_inputs = context.buffers.named("layer_inputs", torch.float32)

    def forward(self, residual: Tensor) -> Tensor:
        context = self.context
        own_input = self._layer_inputs(len(residual), self.all_inputs)[:, self.channels]
        gate = project(context, context.buffers.gate_up, residual, self.gate)
        context.kernels.gated_activation(gate, gate, own_input, self.activation)
        update = project(context, context.buffers.update, gate, self.projection)
        self.norm.in_place(update)
        return update


class ScaledSandwichLayer(SandwichLayer):
    """Ends by scaling the whole residual, so it leaves no update for the next layer to add."""

    def __init__(
        self,
        new_norm: Callable[[], RMSNorm],
        attention: nn.Module,
        mlp: nn.Module,
        moe: nn.Module | None,
        layer_input: LayerInput | None,
    ) -> None:
        super().__init__(new_norm, attention, mlp)
        self.context = self.input_layernorm.context
        self.moe = moe
        if moe:
            self.post_feedforward_layernorm_1 = new_norm()
            self.post_feedforward_layernorm_2 = new_norm()
        self.layer_input = layer_input
        self.layer_scalar = declare_weight(1)
        self._wide_residual = self.context.buffers.named("wide_residual", torch.float32)

    def forward(self, residual: Tensor, update: Tensor | None, cos_sin: CosSin, step: Step) -> None:
        kernels = self.context.kernels
        attention_out = self.self_attn(self.input_layernorm(residual, update), cos_sin, step)
        self.post_attention_layernorm.in_place(attention_out)
        mlp_out = self.mlp(self.pre_feedforward_layernorm(residual, attention_out))
        if self.moe:
            self.post_feedforward_layernorm_1.in_place(mlp_out)
            moe_out = self.moe(residual)
            self.post_feedforward_layernorm_2.in_place(moe_out)
            kernels.scale(mlp_out, moe_out, addend=mlp_out)
        self.post_feedforward_layernorm.in_place(mlp_out)
        total = self._wide_residual(*residual.shape)  # so that these steps round only once
        kernels.scale(total, mlp_out, addend=residual)
        if self.layer_input:
            kernels.scale(total, self.layer_input(total), addend=total)
        kernels.multiply(total, self.layer_scalar.expand(len(total), 1))
        kernels.scale(residual, total)
