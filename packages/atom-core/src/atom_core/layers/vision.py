"""A vision transformer. It runs once for each image, outside any step, and every TP rank has all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.keeping import Keeper, keep_parameter
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm
from atom_core.layers.rope import as_angles

_ACTIVATIONS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}


@dataclass(frozen=True)
class TowerShape:
    width: int
    heads: int
    inner: int
    layers: int
    patch: tuple[int, ...]
    merge: tuple[int, int]
    """How many patches, down and across, make one token."""
    epsilon: float
    merger_epsilon: float


class _Dense(nn.Module):
    def __init__(self, context: Context, outputs: int, *inputs: int) -> None:
        super().__init__()
        self.context = context
        self.weight, self.bias = declare_weight(outputs, *inputs), declare_weight(outputs)

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=self.context.dtype)
        self.context.kernels.linear(out, x.flatten(1), [Matrix(self.weight.flatten(1), self.bias)])
        return out


class _QueryKeyValue(_Dense, SelfLoading):
    """Stored fused, or as three projections. Those rotate the halves of a head, where the fused one rotates pairs."""

    def __init__(self, context: Context, width: int, num_heads: int) -> None:
        super().__init__(context, 3 * width, width)
        self.num_heads = num_heads

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if f"{path}.q_proj.weight" not in claims.stored:
            return None
        width = self.weight.shape[1]
        for part in "qkv":
            claims.take(f"{path}.{part}_proj.weight", FLOAT_DTYPES, (width, width))
            claims.take(f"{path}.{part}_proj.bias", FLOAT_DTYPES, (width,))

        def bind(fetch: Fetch) -> None:
            for name in ("weight", "bias"):
                query, key, value = (fetch(f"{path}.{part}_proj.{name}") for part in "qkv")
                fused = torch.cat([self._halves_to_pairs(query), self._halves_to_pairs(key), value])
                setattr(self, name, nn.Parameter(fused, requires_grad=False))

        return bind

    def keep(self, keeper: Keeper) -> None:
        for name in ("weight", "bias"):
            keep_parameter(self, name, keeper)

    def _halves_to_pairs(self, rows: Tensor) -> Tensor:
        halves: Tensor = rows.unflatten(0, (self.num_heads, 2, -1))
        return halves.transpose(1, 2).flatten(0, 2)


class _Perceptron(nn.Module):
    """Normalizes each patch, then takes as many together as make up its inputs."""

    def __init__(self, context: Context, width: int, epsilon: float, sizes: Sequence[int], approximation: str) -> None:
        super().__init__()
        self.inputs, self.approximation = sizes[0], approximation
        self.norm = LayerNorm(context, width, epsilon)
        self.up, self.down = _Dense(context, sizes[1], sizes[0]), _Dense(context, sizes[2], sizes[1])

    def forward(self, x: Tensor) -> Tensor:
        inner = self.up(self.norm(torch.empty_like(x), x).view(-1, self.inputs))
        out: Tensor = self.down(functional.gelu(inner, approximate=self.approximation))
        return out


class _Block(nn.Module):
    def __init__(self, context: Context, shape: TowerShape, approximation: str) -> None:
        super().__init__()
        self.context, self.heads, width = context, shape.heads, shape.width
        self.norm = LayerNorm(context, width, shape.epsilon)
        self.qkv = _QueryKeyValue(context, width, shape.heads)
        self.out = _Dense(context, width, width)
        self.mlp = _Perceptron(context, width, shape.epsilon, (width, shape.inner, width), approximation)

    def forward(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        heads = self.qkv(self.norm(torch.empty_like(x), x)).unflatten(1, (3 * self.heads, -1))
        self.context.kernels.rope(heads[:, : 2 * self.heads], angles, interleaved)
        queries, keys, values = heads.chunk(3, dim=1)
        attended = queries.new_empty(queries.shape)
        self.context.kernels.full_attention(attended, queries, keys, values, queries.shape[-1] ** -0.5)
        x += self.out(attended)
        return x.add_(self.mlp(x))


class Tower(nn.Module):
    """The families differ in the order of patches, in how they stretch their table of positions, and in their RoPE."""

    def __init__(
        self,
        config: Config,
        context: Context,
        shape: TowerShape,
        outputs: int,
        table: Sequence[int],
        style: Literal["blocks", "rows"],
    ) -> None:
        super().__init__()
        if (activation := config.text("hidden_act", "gelu_pytorch_tanh")) not in _ACTIVATIONS:
            raise config.invalid("hidden_act", f"ATOM supports only {' and '.join(_ACTIVATIONS)}")
        self.context, self.shape, self.in_rows = context, shape, style == "rows"
        self.patches, self.positions = _Dense(context, shape.width, *shape.patch), declare_weight(*table, shape.width)
        self.blocks = nn.ModuleList(_Block(context, shape, _ACTIVATIONS[activation]) for _ in range(shape.layers))
        self.norm = LayerNorm(context, shape.width, shape.epsilon) if self.in_rows else None
        merged = shape.width * shape.merge[0] * shape.merge[1]
        self.merger = _Perceptron(context, shape.width, shape.merger_epsilon, (merged, merged, outputs), "none")
        quarter, theta = (
            shape.width // shape.heads // 4,
            config.section("rope_parameters").number("rope_theta", 10000.0),
        )
        self.frequencies = 1 / theta ** (torch.arange(quarter, device=context.device) / quarter)

    def forward(self, pixels: Tensor, grids: Tensor) -> list[Tensor]:
        """The embeddings of each image, from all their patches and their grids of (1, height, width)."""
        if (grids[:, 0] != 1).any():
            raise ValueError("ATOM does not support video. Send its frames as images.")
        images = pixels.to(self.context.device, self.context.dtype).split_with_sizes(grids.prod(1).tolist())
        return [self._embed(image, *grid[1:]) for image, grid in zip(images, grids.tolist(), strict=True)]

    def _embed(self, pixels: Tensor, height: int, width: int) -> Tensor:
        down, across = self.shape.merge
        order = (
            torch.arange(height * width, device=pixels.device)
            .view(-1, down, width // across, across)
            .transpose(1, 2)
            .flatten()
        )
        radians = torch.stack([order // width, order % width], dim=1)[..., None] * self.frequencies
        angles = as_angles((radians.flip(1).mT if self.in_rows else radians).flatten(1))
        x = self.patches(pixels[order] if self.in_rows else pixels.contiguous()) + self._table(height, width)[order]
        for block in self.blocks:
            x = block(x, angles, self.in_rows)
        embeddings: Tensor = self.merger(self.norm(x, x) if self.norm else x)
        return embeddings

    def _table(self, height: int, width: int) -> Tensor:
        table = self.positions.float()
        grid = table if table.ndim == 3 else table.unflatten(0, (round(len(table) ** 0.5), -1))
        mode = "bicubic" if self.in_rows else "bilinear"
        stretched = functional.interpolate(
            grid.movedim(2, 0)[None], (height, width), mode=mode, align_corners=not self.in_rows
        )
        return stretched[0].flatten(1).T.to(self.context.dtype)


def token_positions(length: int, images: Sequence[tuple[int, Sequence[int]]], merge: int) -> Tensor:
    """[3, length], given each image's first token and grid. Text goes on after an image's longer side."""
    pieces, done, position = [], 0, 0
    for first, (_, height, width) in [*sorted(images), (length, (1, 0, 0))]:
        pieces.append(torch.arange(position, position + first - done).expand(3, -1))
        position += first - done
        down, across = height // merge, width // merge
        pieces.append(torch.cartesian_prod(*map(torch.arange, (1, down, across))).T + position)
        done, position = first + down * across, position + max(down, across)
    return torch.cat(pieces, dim=1)
