"""Vision encoders, which turn an image's pixels into embeddings for the language model."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from atom_core.checkpoint.config import Config
from atom_core.layers.attention.rope import cos_sin_of
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm
from atom_core.layers.vision.vit import Block, Dense, NormedMLP, VisionShape, build_blocks
from atom_core.runtime.images import ImageGeometry


class VisionEncoder(nn.Module):
    """What a host calls, with its image processor's pixels and grids. It returns each image's embeddings."""

    context: Context
    shape: VisionShape
    geometry: ImageGeometry
    deepstack: Sequence[int] = ()
    """The layers after which it makes further tokens, for the language model's first layers."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self.context.buffers.image.release()


class PatchGridEncoder(VisionEncoder):
    """One whose processor has cut each image into patches, at the image's own resolution."""

    def forward(self, pixels: Tensor, grids: Tensor) -> list[Tensor]:
        """The embeddings of each image, from all their patches and their grids of (1, height, width)."""
        if (grids[:, 0] != 1).any():
            raise ValueError("ATOM does not support video. Send its frames as images.")
        images = pixels.to(self.context.device, self.context.dtype).split_with_sizes(grids.prod(1).tolist())
        sizes = grids[:, 1:].tolist()
        return [self.embed(image, height, width) for image, (height, width) in zip(images, sizes, strict=True)]

    def embed(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """[tokens, (1 + the deepstack layers) * out_features], of one image."""
        raise NotImplementedError


class NativeResolutionEncoder(PatchGridEncoder):
    """A ViT with 2-D RoPE, at each image's own resolution, and a merger that makes its patches into tokens.

    Patches arrive in "blocks", one token's after another's (Qwen3-VL), or in the image's "rows" (MoonViT). The two
    styles also differ in how they stretch their table of positions, in their RoPE, and in a final norm.

    After each of the `deepstack` layers another merger makes tokens too (Meng et al., 2024).
    """

    def __init__(
        self,
        config: Config,
        context: Context,
        shape: VisionShape,
        out_features: int,
        style: Literal["blocks", "rows"],
        deepstack: Sequence[int] = (),
    ) -> None:
        super().__init__()
        hidden_size = shape.hidden_size
        self.context = context
        self.shape = shape
        self.geometry = ImageGeometry(math.prod(shape.patch), shape.merge)
        self.deepstack = deepstack
        self.in_rows = style == "rows"
        self.patches = Dense(context, hidden_size, *shape.patch, min_bits=16)
        self.positions = declare_weight(*shape.position_table, hidden_size)
        self.blocks = build_blocks(config, context, shape)
        self.norm = LayerNorm(context, hidden_size, shape.epsilon) if self.in_rows else None
        merged_size = hidden_size * math.prod(shape.merge)
        merger_norm = LayerNorm(context, hidden_size, shape.merger_epsilon)
        self.merger = NormedMLP(context, merger_norm, merged_size, merged_size, out_features)
        deepstack_norms = (LayerNorm(context, merged_size, shape.merger_epsilon) for _ in deepstack)
        self.deepstack_merger_list = nn.ModuleList(
            NormedMLP(context, norm, merged_size, merged_size, out_features) for norm in deepstack_norms
        )
        self.frequencies = axial_frequencies(config, context, shape.head_dim)

    def embed(self, pixels: Tensor, height: int, width: int) -> Tensor:
        order = block_order(height, width, self.shape.merge).to(pixels.device)
        radians = torch.stack([order // width, order % width], dim=1)[..., None] * self.frequencies
        cos_sin = cos_sin_of((radians.flip(1).mT if self.in_rows else radians).flatten(1))
        patches = pixels[order] if self.in_rows else pixels.contiguous()
        x = self.patches(patches) + self._position_embeddings(height, width)[order]
        by_layer = {}
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            # MoonViT rotates pairs. transformers splits its projection, and reorders the rows to rotate halves.
            x = block(x, cos_sin, self.in_rows and block.qkv.is_fused)
            if layer in self.deepstack:
                by_layer[layer] = self.deepstack_merger_list[self.deepstack.index(layer)](x)
        return torch.cat([self.merger(self.norm(x, x) if self.norm else x), *by_layer.values()], dim=1)

    def _position_embeddings(self, height: int, width: int) -> Tensor:
        """[height * width, hidden_size]: the learned table, stretched to this image."""
        table = self.positions.float()
        grid = table if table.ndim == 3 else table.unflatten(0, (round(len(table) ** 0.5), -1))
        mode = "bicubic" if self.in_rows else "bilinear"
        stretched = functional.interpolate(
            grid.movedim(2, 0)[None], (height, width), mode=mode, align_corners=not self.in_rows
        )
        return stretched[0].flatten(1).T.to(self.context.dtype)


def cut_into_patches(image: Tensor, patch_size: int) -> Tensor:
    """[patches, channels * patch_size * patch_size] in the order of its rows, from [channels, height, width]."""
    squares = image.unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size)
    return squares.movedim(0, 2).flatten(2).flatten(0, 1)


def block_order(height: int, width: int, merge: tuple[int, int]) -> Tensor:
    """The indexes of a grid's patches, with those that make one token together."""
    merge_height, merge_width = merge
    cells = torch.arange(height * width).view(-1, merge_height, width // merge_width, merge_width)
    return cells.transpose(1, 2).flatten()


def axial_frequencies(
    config: Config, context: Context, head_dim: int, num_axes: int = 2, default_theta: float = 10000.0
) -> Tensor:
    """Those of a 2-D RoPE, for one of the `num_axes` equal parts of a head."""
    parameters = config.section("rope_parameters")
    parameters.require({"rope_type": ["default", "axial"]})
    if head_dim % 4:
        raise config.invalid("hidden_size", f"RoPE cannot pair up {head_dim} channels of a head for two axes")
    theta = parameters.number("rope_theta", config.number("rope_theta", default_theta))
    num_pairs = head_dim // (2 * num_axes)
    return 1 / theta ** (torch.arange(num_pairs, device=context.device) / num_pairs)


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
