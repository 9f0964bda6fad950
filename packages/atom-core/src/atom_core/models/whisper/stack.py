"""The layers of Whisper's encoder and decoder, which differ only in what they attend to."""

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.cross import CrossAttention
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.audio import AudioDecoder
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.embedding import Embedding
from atom_core.layers.linear import Linear, project
from atom_core.layers.norm import LayerNorm
from atom_core.runtime.step import Step

_EPSILON = 1e-5


class _SelfAttention(Attention):
    def build_inputs(self, in_features: int, bias: bool) -> tuple[Linear, ...]:
        """Keys have no bias, which the softmax would cancel."""
        super().build_inputs(in_features, bias)
        self.k_proj = Linear(in_features, self.k_proj.out_features, rows=self.k_proj.rows)
        return self.q_proj, self.k_proj, self.v_proj


class _CrossAttention(CrossAttention, _SelfAttention):
    """Its keys have no bias either."""


class _Layer(nn.Module):
    """Self-attention, any cross-attention, and an MLP, each behind a norm. It updates the residual in place."""

    def __init__(self, config: Config, context: Context, encoding_length: int | None) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        intermediate_size = config.integer("intermediate_size")
        mlp_channels = context.groups.tp.channel_share(intermediate_size, "MLP channels")
        self.context = context
        self.self_attn_layer_norm = LayerNorm(context, hidden_size, _EPSILON)
        self.self_attn = _SelfAttention(config, context, qkv_bias=True, output_bias=True, rope=False)
        self.encoder_attn = None
        if encoding_length:
            self.encoder_attn_layer_norm = LayerNorm(context, hidden_size, _EPSILON)
            self.encoder_attn = _CrossAttention(config, context, encoding_length, bias=True)
        self.final_layer_norm = LayerNorm(context, hidden_size, _EPSILON)
        self.fc1 = Linear(hidden_size, intermediate_size, bias=True, rows=mlp_channels)
        self.fc2 = Linear(intermediate_size, hidden_size, bias=True, columns=mlp_channels)

    def forward(self, residual: Tensor, step: Step) -> None:
        context = self.context
        normalized = context.buffers.normalized(*residual.shape)
        self._add(residual, self.self_attn(self.self_attn_layer_norm(normalized, residual), None, step))
        if self.encoder_attn:
            self._add(residual, self.encoder_attn(self.encoder_attn_layer_norm(normalized, residual), None, step))
        intermediate = project(context, context.buffers.gate_up, self.final_layer_norm(normalized, residual), self.fc1)
        context.kernels.gelu(intermediate)
        self._add(residual, context.sum_over_tp(project(context, context.buffers.update, intermediate, self.fc2)))

    def _add(self, residual: Tensor, update: Tensor) -> None:
        self.context.kernels.scale(residual, update, addend=residual)


class Stack(nn.Module):
    """Learned positions, the layers and a final norm, on [tokens, hidden_size]."""

    def __init__(self, config: Config, context: Context, encoding_length: int | None = None) -> None:
        """With an `encoding_length` its layers also attend to an encoding."""
        super().__init__()
        hidden_size = config.integer("hidden_size")
        self.context = context
        self.embed_positions = declare_weight(config.integer("max_position_embeddings"), hidden_size)
        indexes = range(config.integer("num_hidden_layers"))
        self.layers = nn.ModuleDict({str(index): _Layer(config, context, encoding_length) for index in indexes})
        self.layer_norm = LayerNorm(context, hidden_size, _EPSILON)

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        context = self.context
        placed = context.buffers.update(*residual.shape)
        context.kernels.embed(placed, self.embed_positions, positions)
        context.kernels.scale(residual, placed, addend=residual)
        for layer in self.layers.values():
            layer(residual, step)
        hidden: Tensor = self.layer_norm(context.buffers.normalized(*residual.shape), residual)
        return hidden


class TextStack(Stack, AudioDecoder):
    """The decoder, which also has the tokens' embeddings."""

    def __init__(self, config: Config, context: Context, encoding_length: int) -> None:
        super().__init__(config, context, encoding_length)
        self.max_length = len(self.embed_positions)
        self.embed_tokens = Embedding(context, config.integer("vocab_size"), config.integer("hidden_size"))


def half_of(config: Config, half: str) -> Config:
    """The "encoder" or the "decoder", under the keys that the shared blocks read."""
    hidden_size = config.integer("d_model")
    num_heads = config.integer(f"{half}_attention_heads")
    if hidden_size % num_heads:
        raise config.invalid(f"{half}_attention_heads", f"must divide the d_model of {hidden_size}")
    is_decoder = half == "decoder"
    return config.with_values(
        {
            "hidden_size": hidden_size,
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_heads,
            "head_dim": hidden_size // num_heads,
            "num_hidden_layers": config.integer(f"{half}_layers"),
            "intermediate_size": config.integer(f"{half}_ffn_dim"),
            "max_position_embeddings": config.integer("max_target_positions" if is_decoder else "max_source_positions"),
            "is_causal": is_decoder,
        }
    )
