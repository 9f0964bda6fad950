"""The parts of a vision transformer. It runs once for each image, outside any step, and every TP rank has all of it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm

_IS_BY_TANH = {"gelu_pytorch_tanh": True, "gelu": False}


@dataclass(frozen=True)
class VisionShape:
    """The sizes of a vision transformer."""

    hidden_size: int
    num_heads: int
    intermediate_size: int
    num_layers: int
    patch: tuple[int, ...]
    """The shape of one patch's pixels."""
    merge: tuple[int, int]
    """How many patches, down and across, make one token."""
    position_table: tuple[int, ...]
    """The learned positions: a height and a width, or the number of cells of a square."""
    epsilon: float
    merger_epsilon: float


class Dense(nn.Module):
    """A linear layer with a bias, over all the axes of `in_shape`."""

    def __init__(self, context: Context, out_features: int, *in_shape: int) -> None:
        super().__init__()
        self.context = context
        self.weight = declare_weight(out_features, *in_shape)
        self.bias = declare_weight(out_features)

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=self.context.dtype)
        self.context.kernels.linear(out, x.flatten(1), [Matrix(self.weight.flatten(1), self.bias)])
        return out


class _QueryKeyValue(Dense, SelfLoading):
    """Stored fused, or as three projections. Those rotate the halves of a head, where the fused one rotates pairs."""

    def __init__(self, context: Context, hidden_size: int, num_heads: int) -> None:
        super().__init__(context, 3 * hidden_size, hidden_size)
        self.num_heads = num_heads

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if f"{path}.q_proj.weight" not in claims.stored:
            return None
        hidden_size = self.weight.shape[1]
        for part in "qkv":
            claims.take(f"{path}.{part}_proj.weight", FLOAT_DTYPES, (hidden_size, hidden_size))
            claims.take(f"{path}.{part}_proj.bias", FLOAT_DTYPES, (hidden_size,))

        def bind(fetch: Fetch) -> None:
            for name in ("weight", "bias"):
                query, key, value = (fetch(f"{path}.{part}_proj.{name}") for part in "qkv")
                fused = torch.cat([self._halves_to_pairs(query), self._halves_to_pairs(key), value])
                setattr(self, name, nn.Parameter(fused, requires_grad=False))

        return bind

    def shard(self, materializer: Materializer) -> None:
        for name in ("weight", "bias"):
            shard_parameter(self, name, materializer)

    def _halves_to_pairs(self, rows: Tensor) -> Tensor:
        halves: Tensor = rows.unflatten(0, (self.num_heads, 2, -1))
        return halves.transpose(1, 2).flatten(0, 2)


class NormedMLP(nn.Module):
    """Takes as many patches together as make up the size of its norm, and after that as make up `in_features`."""

    def __init__(
        self,
        context: Context,
        norm: LayerNorm,
        in_features: int,
        intermediate_size: int,
        out_features: int,
        by_tanh: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.context = context
        self.by_tanh = by_tanh
        self.norm = norm
        self.up = Dense(context, intermediate_size, in_features)
        self.down = Dense(context, out_features, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        x = x.view(-1, len(self.norm.weight))
        normalized = self.norm(torch.empty_like(x), x)
        intermediate = self.up(normalized.view(-1, self.in_features))
        self.context.kernels.gelu(intermediate, self.by_tanh)
        out: Tensor = self.down(intermediate)
        return out


class Block(nn.Module):
    """Attention among all of an image's patches [patches, hidden_size], and an MLP."""

    def __init__(self, context: Context, shape: VisionShape, by_tanh: bool) -> None:
        super().__init__()
        hidden_size = shape.hidden_size
        self.context = context
        self.num_heads = shape.num_heads
        self.norm = LayerNorm(context, hidden_size, shape.epsilon)
        self.qkv = _QueryKeyValue(context, hidden_size, shape.num_heads)
        self.out = Dense(context, hidden_size, hidden_size)
        mlp_norm = LayerNorm(context, hidden_size, shape.epsilon)
        self.mlp = NormedMLP(context, mlp_norm, hidden_size, shape.intermediate_size, hidden_size, by_tanh)

    def forward(self, x: Tensor, cos_sin: Tensor | None = None, interleaved: bool = False) -> Tensor:
        kernels = self.context.kernels
        qkv = self.qkv(self.norm(torch.empty_like(x), x)).unflatten(1, (3 * self.num_heads, -1))
        if cos_sin is not None:
            kernels.rope(qkv[:, : 2 * self.num_heads], cos_sin, interleaved)
        queries, keys, values = qkv.chunk(3, dim=1)
        attention_out = queries.new_empty(queries.shape)
        kernels.full_attention(attention_out, queries, keys, values, queries.shape[-1] ** -0.5)
        kernels.scale(x, self.out(attention_out), addend=x)
        kernels.scale(x, self.mlp(x), addend=x)
        return x


def build_blocks(config: Config, context: Context, shape: VisionShape) -> nn.ModuleList:
    """All the layers of a vision encoder."""
    activation = config.text("hidden_act", "gelu_pytorch_tanh")
    if activation not in _IS_BY_TANH:
        raise config.invalid("hidden_act", f"ATOM supports only {' and '.join(_IS_BY_TANH)}")
    return nn.ModuleList(Block(context, shape, _IS_BY_TANH[activation]) for _ in range(shape.num_layers))
