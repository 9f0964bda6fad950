"""The stack of layers, and the ways in which a layer places its norms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.cache import CachingAttention
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context
from atom_core.layers.embedding import Embedding
from atom_core.layers.lora import narrow_loras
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
        return self.feed_forward(residual, self.self_attn(self.attention_input(residual, update), cos_sin, step))

    def attention_input(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Also adds the update to the residual."""
        normalized: Tensor = self.input_layernorm(residual, update)
        return normalized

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
        attention_out = self.self_attn(self.attention_input(residual, update), cos_sin, step)
        self.post_attention_layernorm.in_place(attention_out)
        self._kernels.scale(residual, attention_out, addend=residual)
        mlp_out: Tensor = self.mlp(residual)
        self.post_feedforward_layernorm.in_place(mlp_out)
        return mlp_out

    def attention_input(self, residual: Tensor, update: Tensor | None) -> Tensor:
        if update is not None:
            self._kernels.scale(residual, update, addend=residual)
        return residual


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
        """Whether it can take only the wanted tokens through its last layer. Subclasses have other needs."""
        if type(self) is not Decoder or not self.layers or self.tapped_layers or not self.context.groups.is_last_stage:
            return False
        *_, layer = self.layers.values()
        is_plain = type(layer) in (DecoderLayer, SandwichLayer, PostNormLayer)
        return is_plain and isinstance(layer.self_attn, CachingAttention) and layer.self_attn.can_narrow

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
                return self._finish_wanted(layer, residual, update, cos_sin, step)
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

    def _finish_wanted(
        self, layer: nn.Module, residual: Tensor, update: Tensor | None, cos_sin: CosSin | None, step: Step
    ) -> Tensor:
        """Returns a row for each wanted token. The others only leave their keys and values in the last layer."""
        assert isinstance(layer, DecoderLayer | PostNormLayer)
        attention = layer.self_attn
        assert isinstance(attention, CachingAttention)
        assert attention.cache
        if not step.wanted:
            attention.write_cache(layer.attention_input(residual, update), cos_sin, step)
            return residual[:0]
        wanted = self.context.buffers.wanted(len(step.wanted))
        own_residual = self._rows(residual, wanted, "residual")
        own_update = None if update is None else self._rows(update, wanted, "update")
        attention.write_cache(layer.attention_input(residual, update), cos_sin, step)
        narrow_loras(self.context, len(residual), wanted)
        own_step = attention.cache.narrowed(step, wanted)
        own_update = layer(own_residual, own_update, self._angles_of(cos_sin, wanted), own_step)
        hidden: Tensor = self.norm(own_residual, own_update)
        return hidden

    def _angles_of(self, cos_sin: CosSin | None, wanted: Tensor) -> CosSin | None:
        if isinstance(cos_sin, Tensor):
            return self._rows(cos_sin, wanted, "angles")
        return cos_sin and {name: self._rows(angles, wanted, f"{name} angles") for name, angles in cos_sin.items()}

    def _rows(self, by_token: Tensor, wanted: Tensor, name: str) -> Tensor:
        """A copy of the wanted tokens' rows, in a buffer of its own."""
        rows = self.context.buffers.named(f"wanted {name}", by_token.dtype)(len(wanted), *by_token.shape[1:])
        self.context.kernels.embed(rows.flatten(1), by_token.flatten(1), wanted)
        return rows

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
