"""The parts of a vision transformer. It runs once for each image, outside any step, and every TP rank has all of it."""

from dataclasses import dataclass

from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import GELU_TANH, SILU, Activation
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm

_IS_BY_TANH = {"gelu_pytorch_tanh": True, "gelu": False}
_AS_GATES = {"gelu_pytorch_tanh": GELU_TANH, "silu": SILU, "quick_gelu": Activation(alpha=1.702)}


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
    """The learned positions: a height and a width, the number of cells of a square, or none."""
    epsilon: float
    merger_epsilon: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


def activation_name(config: Config, key: str, default: str) -> str:
    """One that `activate` takes."""
    name = config.text(key, default)
    if name not in (known := _IS_BY_TANH | _AS_GATES):
        raise config.invalid(key, f"ATOM supports only {', '.join(known)}")
    return name


def activate(context: Context, x: Tensor, name: str, up: Tensor | None = None) -> None:
    """In place, x [patches, width] becomes its activation, times any `up`."""
    kernels = context.kernels
    if name in _IS_BY_TANH and up is None:
        kernels.gelu(x, _IS_BY_TANH[name])
    elif name in _AS_GATES:
        factors = x.new_ones(x.shape[1]).expand_as(x) if up is None else up
        kernels.gated_activation(x, x, factors, _AS_GATES[name])
    else:
        assert up is not None
        kernels.gelu(x)
        kernels.multiply(x, up)


class PatchRMSNorm(nn.Module):
    """An RMSNorm that is called as `LayerNorm` is, since an image may be larger than a step's buffers."""

    def __init__(self, context: Context, size: int, epsilon: float) -> None:
        super().__init__()
        self.context = context
        self.epsilon = epsilon
        self.weight = declare_weight(size)

    def forward(self, out: Tensor, x: Tensor) -> Tensor:
        self.context.kernels.rms_norm(out, x, self.weight, self.epsilon)
        return out


class Dense(ShardedModule):
    """A linear layer over all the axes of `in_shape`. Quantizing on load leaves it at least `min_bits`.

    Arithmetic bounds an encoder's speed, so fewer bits than 8 would only lose detail.
    """

    def __init__(
        self, context: Context, out_features: int, *in_shape: int, bias: bool = True, min_bits: int = 8
    ) -> None:
        super().__init__()
        self.context = context
        self.out_features = out_features
        self.min_bits = min_bits if context.device.type == "cpu" else 16
        self.weight = declare_weight(out_features, *in_shape)
        self.bias = declare_weight(out_features) if bias else None
        self.matrices: list[Matrix] = []
        """Once the weights are bound."""

    def stored_matrices(self) -> list[Matrix]:
        return [Matrix(self.weight.flatten(1), self.bias)]

    def shard(self, materializer: Materializer) -> None:
        dtype = self.context.dtype
        self.matrices = [materializer.matrix(one, self.min_bits, encoder_dtype=dtype) for one in self.stored_matrices()]
        del self.weight, self.bias
        for name in list(dict(self.named_parameters())):
            shard_parameter(self, name, materializer)

    def forward(self, x: Tensor, buffer: str | None = None) -> Tensor:
        """The result lies in new memory, or in the image's `buffer` of this name."""
        shape = (len(x), self.out_features)
        out = self.context.buffers.image(buffer, *shape) if buffer else x.new_empty(shape, dtype=self.context.dtype)
        self.context.kernels.linear(out, x.flatten(1), self.matrices)
        return out


class _QueryKeyValue(Dense, SelfLoading):
    """Stored fused, or as three projections."""

    def __init__(self, context: Context, hidden_size: int, bias: bool) -> None:
        super().__init__(context, 3 * hidden_size, hidden_size, bias=bias)
        self._parts: list[Matrix] = []

    @property
    def is_fused(self) -> bool:
        return len(self.matrices) == 1

    def stored_matrices(self) -> list[Matrix]:
        return self._parts or super().stored_matrices()

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if f"{path}.q_proj.weight" not in claims.stored:
            return None
        hidden_size = self.weight.shape[1]
        modules = [f"{path}.{part}_proj" for part in "qkv"]
        has_bias = self.bias is not None
        for module in modules:
            claims.take(f"{module}.weight", FLOAT_DTYPES, (hidden_size, hidden_size))
            if has_bias:
                claims.take(f"{module}.bias", FLOAT_DTYPES, (hidden_size,))

        def bind(fetch: Fetch) -> None:
            self._parts = [
                Matrix(fetch(f"{one}.weight"), fetch(f"{one}.bias") if has_bias else None) for one in modules
            ]

        return bind

    def shard(self, materializer: Materializer) -> None:
        super().shard(materializer)
        del self._parts


class NormedMLP(nn.Module):
    """Takes as many patches together as make up the size of its norm, and after that as make up `in_features`."""

    def __init__(
        self,
        context: Context,
        norm: LayerNorm | PatchRMSNorm,
        in_features: int,
        intermediate_size: int,
        out_features: int,
        activation: str = "gelu",
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.context = context
        self.activation = activation
        self.norm = norm
        self.up = Dense(context, intermediate_size, in_features)
        self.down = Dense(context, out_features, intermediate_size)

    def forward(self, x: Tensor, buffer: str | None = None) -> Tensor:
        x = x.view(-1, len(self.norm.weight))
        normalized = self.norm(self.context.buffers.image("normalized", *x.shape), x)
        intermediate = self.up(normalized.view(-1, self.in_features), "wide")
        activate(self.context, intermediate, self.activation)
        out: Tensor = self.down(intermediate, buffer)
        return out


class NormedGatedMLP(nn.Module):
    """An RMSNorm, and SwiGLU or GeGLU."""

    def __init__(
        self, context: Context, shape: VisionShape, activation: str, bias: bool, dense: type[Dense] = Dense
    ) -> None:
        super().__init__()
        self.context = context
        self.activation = activation
        self.norm = PatchRMSNorm(context, shape.hidden_size, shape.epsilon)
        self.gate = dense(context, shape.intermediate_size, shape.hidden_size, bias=bias)
        self.up = dense(context, shape.intermediate_size, shape.hidden_size, bias=bias)
        self.down = dense(context, shape.hidden_size, shape.intermediate_size, bias=bias)

    def forward(self, x: Tensor, buffer: str | None = None) -> Tensor:
        normalized = self.norm(self.context.buffers.image("normalized", *x.shape), x)
        intermediate = self.gate(normalized, "wide")
        activate(self.context, intermediate, self.activation, self.up(normalized, "up"))
        out: Tensor = self.down(intermediate, buffer)
        return out


class Block(nn.Module):
    """Attention among an image's patches [patches, hidden_size], and an MLP that has its own norm."""

    def __init__(
        self, context: Context, shape: VisionShape, norm: LayerNorm | PatchRMSNorm, mlp: nn.Module, bias: bool = True
    ) -> None:
        super().__init__()
        self.context = context
        self.num_heads = shape.num_heads
        self.norm = norm
        self.qkv = _QueryKeyValue(context, shape.hidden_size, bias)
        self.out = Dense(context, shape.hidden_size, shape.hidden_size, bias=bias)
        self.mlp = mlp

    def forward(
        self, x: Tensor, cos_sin: Tensor | None = None, interleaved: bool = False, window_ends: Tensor | None = None
    ) -> Tensor:
        """With `window_ends`, the patches are windows end to end, and each sees only its own."""
        kernels = self.context.kernels
        normalized = self.norm(self.context.buffers.image("normalized", *x.shape), x)
        qkv = self.qkv(normalized, "wide").unflatten(1, (3 * self.num_heads, -1))
        if cos_sin is not None:
            kernels.rope(qkv[:, : 2 * self.num_heads], cos_sin, interleaved)
        queries, keys, values = qkv.chunk(3, dim=1)
        attention_out = normalized.view(queries.shape)  # which has been used
        scale = queries.shape[-1] ** -0.5
        if window_ends is None:
            kernels.full_attention(attention_out, queries, keys, values, scale)
        else:
            kernels.packed_attention(attention_out, queries, keys, values, window_ends, scale)
        kernels.scale(x, self.out(attention_out, "update"), addend=x)
        kernels.scale(x, self.mlp(x, "update"), addend=x)
        return x


def build_blocks(
    config: Config, context: Context, shape: VisionShape, default_activation: str = "gelu_pytorch_tanh"
) -> nn.ModuleList:
    """All the layers of a vision encoder that has LayerNorm and plain MLPs."""
    activation = activation_name(config, "hidden_act", default_activation)
    hidden_size = shape.hidden_size

    def new_block() -> Block:
        norm, mlp_norm = (LayerNorm(context, hidden_size, shape.epsilon) for _ in range(2))
        mlp = NormedMLP(context, mlp_norm, hidden_size, shape.intermediate_size, hidden_size, activation)
        return Block(context, shape, norm, mlp)

    return nn.ModuleList(new_block() for _ in range(shape.num_layers))


def build_gated_blocks(context: Context, shape: VisionShape, activation: str, bias: bool) -> nn.ModuleList:
    """All the layers of one that has RMSNorm and gated MLPs."""

    def new_block() -> Block:
        norm = PatchRMSNorm(context, shape.hidden_size, shape.epsilon)
        return Block(context, shape, norm, NormedGatedMLP(context, shape, activation, bias), bias)

    return nn.ModuleList(new_block() for _ in range(shape.num_layers))
