"""The stack of an encoder, which attends in both directions, and the layers that encoders share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import SILU
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.embedding import Embedding
from atom_core.layers.linear import Linear, MergedLinear, prepare_for_encoding, project, shifted
from atom_core.layers.norm import LayerNorm
from atom_core.runtime.step import Step


class BertAttention(Attention):
    """With biases, and with no RoPE."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context, qkv_bias=True, output_bias=True, rope=False)
        # Rounding this twelfth of the weights, and its inputs, would make half of an embedding's error.
        self.v_proj.min_bits = 16


class GeluMLP(nn.Module):
    """down(GELU(up(x))), with biases, on [tokens, hidden_size]."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        intermediate_size = config.integer("intermediate_size")
        local_channels = context.groups.tp.channel_share(intermediate_size, "MLP channels")
        self.context = context
        self.up_proj = Linear(hidden_size, intermediate_size, bias=True, rows=local_channels)
        self.down_proj = Linear(intermediate_size, hidden_size, bias=True, columns=local_channels)

    def forward(self, x: Tensor) -> Tensor:
        context = self.context
        intermediate = project(context, context.buffers.gate_up, x, self.up_proj)
        context.kernels.gelu(intermediate)
        return context.sum_over_tp(project(context, context.buffers.update, intermediate, self.down_proj))


class MergedGluMLP(nn.Module):
    """down(activation(gate(x)) * up(x)), where gate and up are stored as one weight.

    Unlike `GatedMLP`, it has the exact GELU, which is "gelu", beside "silu", and the gate may be the second half.
    """

    def __init__(
        self, config: Config, context: Context, activation: str, *, gate_first: bool, biases: Sequence[bool]
    ) -> None:
        """`biases` tells whether the merged projection has one, and then whether `down_proj` has."""
        super().__init__()
        hidden_size = config.integer("hidden_size")
        intermediate_size = config.integer("intermediate_size")
        local_channels = context.groups.tp.channel_share(intermediate_size, "MLP channels")
        halves = [local_channels, shifted(local_channels, intermediate_size)]
        merged_bias, down_bias = biases
        self.context = context
        self.merged_proj = MergedLinear(hidden_size, 2 * intermediate_size, halves, merged_bias)
        self.down_proj = Linear(intermediate_size, hidden_size, down_bias, columns=local_channels)
        self._is_gelu = activation == "gelu"
        self._gate_first = gate_first

    def forward(self, x: Tensor) -> Tensor:
        context = self.context
        halves = project(context, context.buffers.gate_up, x, self.merged_proj).chunk(2, dim=1)
        gate, up = halves if self._gate_first else reversed(halves)
        if self._is_gelu:
            context.kernels.gelu(gate)
            context.kernels.multiply(gate, up)
        else:
            context.kernels.gated_activation(gate, gate, up, SILU)
        return context.sum_over_tp(project(context, context.buffers.update, gate, self.down_proj))


class EncoderLayer(nn.Module):
    """BERT's (Devlin et al., 2019): a norm after each sum. It updates the residual [tokens, hidden_size] in place."""

    def __init__(self, new_norm: Callable[[], LayerNorm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.self_attn = attention
        self.attention_norm = new_norm()
        self.mlp = mlp
        self.mlp_norm = new_norm()

    def forward(self, residual: Tensor, cos_sin: CosSin | None, step: Step) -> None:
        _add_and_normalize(residual, self.self_attn(residual, cos_sin, step), self.attention_norm)
        _add_and_normalize(residual, self.mlp(residual), self.mlp_norm)


def _add_and_normalize(residual: Tensor, update: Tensor, norm: LayerNorm) -> None:
    norm.context.kernels.scale(update, update, addend=residual)
    norm(residual, update)


class Encoder(nn.Module):
    """The embeddings, their norm, and all the layers.

    Without a `rope` it has a table of positions, which with a `padding_id` are counted as RoBERTa does.
    """

    update_scale = 1.0

    def __init__(
        self,
        config: Config,
        context: Context,
        rope: nn.Module | None,
        new_layer: Callable[[int], nn.Module],
        norm: LayerNorm,
        padding_id: int | None = None,
    ) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        num_positions = config.integer("max_position_embeddings")
        num_token_types = config.integer("type_vocab_size", 0, minimum=0)
        if hidden_size % config.integer("num_attention_heads") and not config.has("head_dim"):
            raise config.invalid("num_attention_heads", f"must divide the hidden size of {hidden_size}")
        self.context = context
        self.padding_id = padding_id
        self.max_length = num_positions if padding_id is None else num_positions - padding_id - 1
        self.embed_tokens = Embedding(context, config.integer("vocab_size"), hidden_size)
        self.rope = rope
        self.position_embeddings = declare_weight(num_positions, hidden_size) if rope is None else None
        self.token_type_embeddings = declare_weight(num_token_types, hidden_size) if num_token_types else None
        self.norm = norm
        num_layers = config.integer("num_hidden_layers")
        self.layers = nn.ModuleDict({str(index): new_layer(index) for index in range(num_layers)})
        prepare_for_encoding(context, self.layers)
        self.final_norm: LayerNorm | None = None
        """A family whose layers normalize their inputs sets it."""

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        kernels = self.context.kernels
        if self.token_type_embeddings is not None:
            token_types = self.context.buffers.token_types(len(residual))
            if len(self.token_type_embeddings) == 1:  # some tokenizers mark a pair's second text all the same
                kernels.call(token_types.zero_)
            self._add_rows(residual, self.token_type_embeddings, token_types)
        if self.padding_id is not None:
            kernels.call(lambda: self._count_past_padding(positions))
        if self.position_embeddings is not None:
            self._add_rows(residual, self.position_embeddings, positions)
        self.norm(residual, residual)
        cos_sin = None if self.rope is None else self.rope(positions)
        for layer in self.layers.values():
            layer(residual, cos_sin, step)
        if self.final_norm:
            self.final_norm(residual, residual)
        return residual

    def _add_rows(self, residual: Tensor, table: Tensor, ids: Tensor) -> None:
        looked_up = self.context.buffers.update(*residual.shape)
        self.context.kernels.embed(looked_up, table, ids)
        self.context.kernels.scale(residual, looked_up, addend=residual)

    def _count_past_padding(self, positions: Tensor) -> None:
        """In place. Padding tokens within a text have the padding id's position, and the others count on from that."""
        assert self.padding_id is not None
        counts = (self.context.buffers.token_ids(len(positions)) != self.padding_id).long()
        totals = counts.cumsum(0)
        sequence_starts = (torch.arange(len(positions)) - positions).clamp(min=0)
        positions.copy_((totals - (totals - counts)[sequence_starts]) * counts + self.padding_id)
