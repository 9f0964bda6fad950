"""A vision transformer. It runs once for each image, outside any step, and every TP rank has all of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm
from atom_core.layers.rope import cos_sin_of

_ACTIVATIONS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}


@dataclass(frozen=True)
class TowerShape:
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


class _Dense(nn.Module):
    def __init__(self, context: Context, out_features: int, *in_shape: int) -> None:
        super().__init__()
        self.context = context
        self.weight = declare_weight(out_features, *in_shape)
        self.bias = declare_weight(out_features)

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=self.context.dtype)
        self.context.kernels.linear(out, x.flatten(1), [Matrix(self.weight.flatten(1), self.bias)])
        return out


class _QueryKeyValue(_Dense, SelfLoading):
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


class _MLP(nn.Module):
    """Normalizes each patch, then takes as many together as make up `in_features`."""

    def __init__(
        self, context: Context, norm: LayerNorm, in_features: int, intermediate_size: int, out_features: int, gelu: str
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.gelu = gelu
        self.norm = norm
        self.up = _Dense(context, intermediate_size, in_features)
        self.down = _Dense(context, out_features, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(torch.empty_like(x), x)
        intermediate = self.up(normalized.view(-1, self.in_features))
        out: Tensor = self.down(functional.gelu(intermediate, approximate=self.gelu))
        return out


class _Block(nn.Module):
    def __init__(self, context: Context, shape: TowerShape, gelu: str) -> None:
        super().__init__()
        hidden_size = shape.hidden_size
        self.context = context
        self.num_heads = shape.num_heads
        self.norm = LayerNorm(context, hidden_size, shape.epsilon)
        self.qkv = _QueryKeyValue(context, hidden_size, shape.num_heads)
        self.out = _Dense(context, hidden_size, hidden_size)
        mlp_norm = LayerNorm(context, hidden_size, shape.epsilon)
        self.mlp = _MLP(context, mlp_norm, hidden_size, shape.intermediate_size, hidden_size, gelu)

    def forward(self, x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
        kernels = self.context.kernels
        qkv = self.qkv(self.norm(torch.empty_like(x), x)).unflatten(1, (3 * self.num_heads, -1))
        kernels.rope(qkv[:, : 2 * self.num_heads], cos_sin, interleaved)
        queries, keys, values = qkv.chunk(3, dim=1)
        attention_out = queries.new_empty(queries.shape)
        kernels.full_attention(attention_out, queries, keys, values, queries.shape[-1] ** -0.5)
        x += self.out(attention_out)
        return x.add_(self.mlp(x))


class Tower(nn.Module):
    """A ViT with 2-D RoPE, at each image's own resolution, and a merger that makes its patches into tokens.

    Patches arrive in "blocks", one token's after another's (Qwen3-VL), or in the image's "rows" (MoonViT). The two
    styles also differ in how they stretch their table of positions, in their RoPE, and in a final norm.
    """

    def __init__(
        self, config: Config, context: Context, shape: TowerShape, out_features: int, style: Literal["blocks", "rows"]
    ) -> None:
        super().__init__()
        activation = config.text("hidden_act", "gelu_pytorch_tanh")
        if activation not in _ACTIVATIONS:
            raise config.invalid("hidden_act", f"ATOM supports only {' and '.join(_ACTIVATIONS)}")
        hidden_size = shape.hidden_size
        self.context = context
        self.shape = shape
        self.in_rows = style == "rows"
        self.patches = _Dense(context, hidden_size, *shape.patch)
        self.positions = declare_weight(*shape.position_table, hidden_size)
        self.blocks = nn.ModuleList(_Block(context, shape, _ACTIVATIONS[activation]) for _ in range(shape.num_layers))
        self.norm = LayerNorm(context, hidden_size, shape.epsilon) if self.in_rows else None
        merged_size = hidden_size * math.prod(shape.merge)
        merger_norm = LayerNorm(context, hidden_size, shape.merger_epsilon)
        self.merger = _MLP(context, merger_norm, merged_size, merged_size, out_features, gelu="none")
        pairs_per_axis = hidden_size // shape.num_heads // 4
        theta = config.section("rope_parameters").number("rope_theta", 10000.0)
        self.frequencies = 1 / theta ** (torch.arange(pairs_per_axis, device=context.device) / pairs_per_axis)

    def forward(self, pixels: Tensor, grids: Tensor) -> list[Tensor]:
        """The embeddings of each image, from all their patches and their grids of (1, height, width)."""
        if (grids[:, 0] != 1).any():
            raise ValueError("ATOM does not support video. Send its frames as images.")
        images = pixels.to(self.context.device, self.context.dtype).split_with_sizes(grids.prod(1).tolist())
        sizes = grids[:, 1:].tolist()
        return [self._embed(image, height, width) for image, (height, width) in zip(images, sizes, strict=True)]

    def _embed(self, pixels: Tensor, height: int, width: int) -> Tensor:
        merge_height, merge_width = self.shape.merge
        cells = torch.arange(height * width, device=pixels.device)
        block_order = cells.view(-1, merge_height, width // merge_width, merge_width).transpose(1, 2).flatten()
        radians = torch.stack([block_order // width, block_order % width], dim=1)[..., None] * self.frequencies
        cos_sin = cos_sin_of((radians.flip(1).mT if self.in_rows else radians).flatten(1))
        patches = pixels[block_order] if self.in_rows else pixels.contiguous()
        x = self.patches(patches) + self._position_embeddings(height, width)[block_order]
        for block in self.blocks:
            x = block(x, cos_sin, self.in_rows)
        embeddings: Tensor = self.merger(self.norm(x, x) if self.norm else x)
        return embeddings

    def _position_embeddings(self, height: int, width: int) -> Tensor:
        """[height * width, hidden_size]: the learned table, stretched to this image."""
        table = self.positions.float()
        grid = table if table.ndim == 3 else table.unflatten(0, (round(len(table) ** 0.5), -1))
        mode = "bicubic" if self.in_rows else "bilinear"
        stretched = functional.interpolate(
            grid.movedim(2, 0)[None], (height, width), mode=mode, align_corners=not self.in_rows
        )
        return stretched[0].flatten(1).T.to(self.context.dtype)


def token_positions(length: int, images: Sequence[tuple[int, Sequence[int]]], merge: int) -> Tensor:
    """[3, length], given each image's first token and grid. Text goes on after an image's longer side."""
    pieces = []
    next_token = 0
    next_position = 0
    empty_image_at_the_end = (length, (1, 0, 0))
    for first_token, (_, height, width) in [*sorted(images), empty_image_at_the_end]:
        text_length = first_token - next_token
        pieces.append(torch.arange(next_position, next_position + text_length).expand(3, -1))
        next_position += text_length
        num_rows = height // merge
        num_columns = width // merge
        pieces.append(torch.cartesian_prod(*map(torch.arange, (1, num_rows, num_columns))).T + next_position)
        next_token = first_token + num_rows * num_columns
        next_position += max(num_rows, num_columns)
    return torch.cat(pieces, dim=1)
