"""BERT's stack (Devlin et al., 2019): learned positions, attention in both directions, and a norm after each sum."""

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.gqa import attend_bidirectionally
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.embedding import Embedding
from atom_core.layers.linear import Linear, channels, project
from atom_core.layers.norm import LayerNorm
from atom_core.runtime.step import Step


def _new_norm(config: Config, context: Context) -> LayerNorm:
    return LayerNorm(context, config.integer("hidden_size"), config.number("layer_norm_eps"))


class EncoderLayer(nn.Module):
    """Attention and then an MLP with GELU. It updates the residual [tokens, hidden_size] in place."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        intermediate_size = config.integer("intermediate_size")
        num_heads = config.integer("num_attention_heads")
        if hidden_size % num_heads:
            raise config.invalid("num_attention_heads", f"must divide the hidden size of {hidden_size}")
        self.context = context
        self.head_dim = hidden_size // num_heads
        tp = context.groups.tp
        head_channels = channels(tp.share(num_heads, "attention heads"), self.head_dim)
        mlp_channels = tp.channel_share(intermediate_size, "MLP channels")

        self.q_proj = Linear(hidden_size, hidden_size, bias=True, rows=head_channels)
        self.k_proj = Linear(hidden_size, hidden_size, bias=True, rows=head_channels)
        self.v_proj = Linear(hidden_size, hidden_size, bias=True, rows=head_channels)
        self.o_proj = Linear(hidden_size, hidden_size, bias=True, columns=head_channels)
        self.attention_norm = _new_norm(config, context)
        self.up_proj = Linear(hidden_size, intermediate_size, bias=True, rows=mlp_channels)
        self.down_proj = Linear(intermediate_size, hidden_size, bias=True, columns=mlp_channels)
        self.mlp_norm = _new_norm(config, context)

    def forward(self, residual: Tensor, step: Step) -> None:
        context = self.context
        qkv = project(context, context.buffers.qkv, residual, self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = qkv.unflatten(1, (-1, self.head_dim)).chunk(3, dim=1)
        attended = attend_bidirectionally(context, step, queries, keys, values, self.head_dim**-0.5)
        self._add_and_normalize(residual, attended.flatten(1), self.o_proj, self.attention_norm)

        intermediate = project(context, context.buffers.gate_up, residual, self.up_proj)
        context.kernels.gelu(intermediate)
        self._add_and_normalize(residual, intermediate, self.down_proj, self.mlp_norm)

    def _add_and_normalize(self, residual: Tensor, x: Tensor, linear: Linear, norm: LayerNorm) -> None:
        context = self.context
        update = context.sum_over_tp(project(context, context.buffers.update, x, linear))
        context.kernels.scale(update, update, addend=residual)
        norm(residual, update)


class Encoder(nn.Module):
    """The embeddings and all the layers. With a `padding_id`, positions are counted as RoBERTa does."""

    update_scale = 1.0

    def __init__(self, config: Config, context: Context, padding_id: int | None = None) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        num_positions = config.integer("max_position_embeddings")
        self.context = context
        self.padding_id = padding_id
        self.max_length = num_positions if padding_id is None else num_positions - padding_id - 1
        self.embed_tokens = Embedding(context, config.integer("vocab_size"), hidden_size)
        self.position_embeddings = declare_weight(num_positions, hidden_size)
        self.token_type_embeddings = declare_weight(config.integer("type_vocab_size"), hidden_size)
        self.norm = _new_norm(config, context)
        num_layers = config.integer("num_hidden_layers")
        self.layers = nn.ModuleDict({str(index): EncoderLayer(config, context) for index in range(num_layers)})

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        kernels = self.context.kernels
        buffers = self.context.buffers
        token_types = buffers.token_types(len(residual))
        if len(self.token_type_embeddings) == 1:  # some tokenizers mark a pair's second text all the same
            kernels.call(token_types.zero_)
        if self.padding_id is not None:
            kernels.call(lambda: self._count_past_padding(positions))
        looked_up = buffers.update(*residual.shape)
        for table, ids in ((self.token_type_embeddings, token_types), (self.position_embeddings, positions)):
            kernels.embed(looked_up, table, ids)
            kernels.scale(residual, looked_up, addend=residual)
        self.norm(residual, residual)
        for layer in self.layers.values():
            layer(residual, step)
        return residual

    def _count_past_padding(self, positions: Tensor) -> None:
        """In place. Padding tokens within a text have the padding id's position, and the others count on from that."""
        assert self.padding_id is not None
        counts = (self.context.buffers.token_ids(len(positions)) != self.padding_id).long()
        totals = counts.cumsum(0)
        sequence_starts = (torch.arange(len(positions)) - positions).clamp(min=0)
        positions.copy_((totals - (totals - counts)[sequence_starts]) * counts + self.padding_id)
