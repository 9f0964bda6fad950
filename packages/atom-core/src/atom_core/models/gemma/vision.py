"""Gemma 3's vision encoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm, OffsetRMSNorm
from atom_core.layers.vision.encoder import VisionEncoder
from atom_core.layers.vision.vit import Dense, VisionShape, build_blocks
from atom_core.runtime.images import ImageGeometry


class SiglipEncoder(VisionEncoder, ShardedModule):
    """SigLIP (Zhai et al., 2023) on square crops of one size, with Gemma 3's projector, which averages patches."""

    def __init__(self, config: Config, context: Context, shape: VisionShape, out_features: int) -> None:
        super().__init__()
        hidden_size = shape.hidden_size
        num_channels, patch_size, _ = shape.patch
        (num_patches,) = shape.position_table
        self.context = context
        self.shape = shape
        self.side = math.isqrt(num_patches)
        crop = (num_channels, self.side * patch_size, self.side * patch_size)
        self.geometry = ImageGeometry(math.prod(shape.patch), shape.merge, crop, num_patches // math.prod(shape.merge))
        self.patches = Dense(context, hidden_size, *shape.patch)
        self.positions = declare_weight(num_patches, hidden_size)
        self.blocks = build_blocks(config, context, shape)
        self.norm = LayerNorm(context, hidden_size, shape.epsilon)
        self.projector_norm = OffsetRMSNorm(context, hidden_size, shape.merger_epsilon)
        self.projector = declare_weight(hidden_size, out_features)

    def shard(self, materializer: Materializer) -> None:
        self.positions = nn.Parameter(materializer.tensor(self.positions), requires_grad=False)
        self._projector = Matrix(materializer.tensor(self.projector).T.contiguous())
        del self.projector

    def forward(self, pixels: Tensor, crop_counts: Tensor | None = None) -> list[Tensor]:
        """The embeddings of each image, from all their crops. By default each crop is an image."""
        images = pixels.split_with_sizes([1] * len(pixels) if crop_counts is None else crop_counts.tolist())
        return [torch.cat([self._embed(crop) for crop in crops]) for crops in images]

    def _embed(self, crop: Tensor) -> Tensor:
        context = self.context
        _, patch_size, _ = self.shape.patch
        patches = functional.unfold(crop.to(context.device, context.dtype), patch_size, stride=patch_size)
        x = self.patches(patches.T.contiguous()) + self.positions.to(context.dtype)
        for block in self.blocks:
            x = block(x)
        grid = self.norm(x, x).T.unflatten(1, (self.side, self.side))
        pooled = functional.avg_pool2d(grid.float(), self.shape.merge).flatten(1).T.contiguous()
        self.projector_norm.in_place(pooled)
        out: Tensor = x.new_empty(len(pooled), len(self._projector.weight))
        context.kernels.linear(out, pooled, [self._projector])
        return out
