"""The stack of layers, and the ways in which a layer places its norms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context
from atom_core.layers.embedding import Embedding
from atom_core.layers.norm import RMSNorm
from atom_core.runtime.step import Step


@dataclass(frozen=True)
class Multipliers:
    """Constant factors in the forward pass, as models trained with muP have."""

    table: float = 1.0
    """Of the embeddings that are looked up, but not of those that a host gives."""
    embeddings: float = 1.0
    updates: float = 1.0
    """Of what attention and the MLP add to the residual."""
    logits: float = 1.0


class DecoderLayer(nn.Module):
    """Attention and then an MLP, each behind a norm of the residual [tokens, hidden_size]."""

    def __init__(self, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = new_norm()
        self.self_attn = attention
        self.post_attention_layernorm = new_norm()
        self.mlp = mlp

    def forward(self, residual: Tensor, update: Tensor | None, cos_sin: CosSin, step: Step) -> Tensor | None:
        """Takes and returns an update not yet added to the residual: the next norm adds it in the same pass."""
        return self.feed_forward(residual, self.attend(residual, update, cos_sin, step))

    def attend(self, residual: Tensor, update: Tensor | None, cos_sin: CosSin | None, step: Step) -> Tensor:
        attention_out: Tensor = self.self_attn(self.input_layernorm(residual, update), cos_sin, step)
        return attention_out

    def feed_forward(self, residual: Tensor, attention_out: Tensor) -> Tensor:
        """What follows attention, in which no token meets another."""
        mlp_out: Tensor = self.mlp(self.post_attention_layernorm(residual, attention_out))
        return mlp_out


class SandwichLayer(DecoderLayer):
    """As `DecoderLayer`, with a second norm on each update, as Gemma 2 has."""

    def __init__(self, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__(new_norm, attention, mlp)
        self.pre_feedforward_layernorm = new_norm()
        self.post_feedforward_layernorm = new_norm()

    def feed_forward(self, residual: Tensor, attention_out: Tensor) -> Tensor:
        self.post_attention_layernorm.in_place(attention_out)
        mlp_out: Tensor = self.mlp(self.pre_feedforward_layernorm(residual, attention_out))
        self.post_feedforward_layernorm.in_place(mlp_out)
        return mlp_out


class PostNormLayer(nn.Module):
    """As `DecoderLayer`, but attention and the MLP read the bare residual, and their updates are normalized."""

    def __init__(self, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.self_attn = attention
        self.post_attention_layernorm = new_norm()
        self.mlp = mlp
        self.post_feedforward_layernorm = new_norm()
        self._kernels = self.post_attention_layernorm.context.kernels

    def forward(self, residual: Tensor, update: Tensor | None, cos_sin: CosSin, step: Step) -> Tensor:
        if update is not None:
            self._kernels.scale(residual, update, addend=residual)
        attention_out = self.self_attn(residual, cos_sin, step)
        self.post_attention_layernorm.in_place(attention_out)
        self._kernels.scale(residual, attention_out, addend=residual)
        mlp_out: Tensor = self.mlp(residual)
        self.post_feedforward_layernorm.in_place(mlp_out)
        return mlp_out


class Decoder(nn.Module):
    """One pipeline stage: its own layers, the embeddings if it is the first, and the final norm if it is the last."""

    can_tap = True
    """False for a stack that has no single residual between its layers."""
    tapped_layers: Sequence[int] = ()
    """Those whose inputs an EAGLE3 head reads. The number of layers stands for the final norm."""

    def __init__(
        self,
        config: Config,
        context: Context,
        rope: nn.Module | None,
        new_layer: Callable[[int], nn.Module],
        norm: RMSNorm,
    ) -> None:
        super().__init__()
        self.context = context
        self.update_scale = norm.update_scale
        if context.groups.is_first_stage:
            self.embed_tokens = Embedding(context, config.integer("vocab_size"), config.integer("hidden_size"))
        self.rope = rope
        local_layers = context.groups.local_layers(config.integer("num_hidden_layers"))
        self.layers = nn.ModuleDict({str(index): new_layer(index) for index in local_layers})
        if context.groups.is_last_stage:
            self.norm = norm

    def angles(self, positions: Tensor) -> CosSin | None:
        return None if self.rope is None else self.rope(positions)

    @property
    def can_narrow(self) -> bool:
        """Whether it can take only the wanted tokens through the end of its last layer. Subclasses have other needs."""
        kinds = [type(layer) for layer in self.layers.values()]
        is_plain = type(self) is Decoder and kinds[-1:] in ([DecoderLayer], [SandwichLayer])
        return is_plain and self.context.groups.is_last_stage and not self.tapped_layers

    def hidden_for_draft(self, hidden: Tensor) -> Tensor:
        return self._taps(hidden) if self.tapped_layers else hidden

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        self.context.only_ops_follow = True
        try:
            return self._through_layers(residual, positions, step)
        finally:
            self.context.only_ops_follow = False

    def _through_layers(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        kernels = self.context.kernels
        cos_sin = self.angles(positions)
        deepstack = () if step.deepstack is None else self.context.buffers.deepstack(*step.deepstack.shape).unbind(1)
        update = None
        for index, layer in enumerate(self.layers.values()):
            self._tap(index, residual, update)
            if step.wanted is not None and index + 1 == len(self.layers):
                assert isinstance(layer, DecoderLayer)
                return self._finish_wanted(layer, residual, layer.attend(residual, update, cos_sin, step), step.wanted)
            update = layer(residual, update, cos_sin, step)
            if index < len(deepstack):
                kernels.scale(residual, deepstack[index], addend=residual)
        self._tap(len(self.layers), residual, update)
        if not self.context.groups.is_last_stage:
            if update is not None:
                kernels.scale(residual, update, self.update_scale, addend=residual)
            return residual
        hidden: Tensor = self.norm(residual, update)
        return hidden

    def _finish_wanted(self, layer: DecoderLayer, residual: Tensor, update: Tensor, wanted: Sequence[int]) -> Tensor:
        """Returns a row for each of `wanted`."""
        buffers = self.context.buffers
        narrow_residual, narrow_update = (buffer(len(wanted), residual.shape[1]) for buffer in buffers.gathered)
        if not wanted:
            return narrow_residual
        self.context.kernels.embed(narrow_residual, residual, buffers.wanted(len(wanted)))
        self.context.kernels.embed(narrow_update, update, buffers.wanted(len(wanted)))
        hidden: Tensor = self.norm(narrow_residual, layer.feed_forward(narrow_residual, narrow_update))
        return hidden

    def _taps(self, like: Tensor) -> Tensor:
        num_tokens, hidden_size = like.shape
        return self.context.buffers.taps(num_tokens, len(self.tapped_layers), hidden_size)

    def _tap(self, layer: int, residual: Tensor, update: Tensor | None) -> None:
        for index in (index for index, tapped in enumerate(self.tapped_layers) if tapped == layer):
            tap = self._taps(residual)[:, index]
            if update is None:
                self.context.kernels.scale(tap, residual)
            else:
                self.context.kernels.scale(tap, update, self.update_scale, addend=residual)
