"""SigLIP (Zhai et al., 2023), on square crops of one size."""

import math

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.kernels.replay import Replays
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import LayerNorm
from atom_core.layers.vision.encoder import VisionEncoder, cut_into_patches
from atom_core.layers.vision.vit import Dense, VisionShape, build_blocks
from atom_core.runtime.images import ImageGeometry

SIGLIP_RENAMES = {
    "^vision_encoder.embeddings.patch_embedding.": "vision_encoder.patches.",
    "^vision_encoder.embeddings.position_embedding.weight": "vision_encoder.positions",
    "^vision_encoder.encoder.layers.": "vision_encoder.blocks.",
    "^vision_encoder.post_layernorm.": "vision_encoder.norm.",
    ".layer_norm1.": ".norm.",
    ".layer_norm2.": ".mlp.norm.",
    ".self_attn.out_proj.": ".out.",
    ".self_attn.": ".qkv.",
    ".fc1.": ".up.",
    ".fc2.": ".down.",
}
SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 16,
}


def patches_a_side(config: Config) -> int:
    """Any pixels beyond the last whole patch are dropped."""
    side = config.integer("image_size") // config.integer("patch_size")
    if not side:
        raise config.invalid("image_size", "must hold a patch")
    return side


class SiglipEncoder(VisionEncoder):
    """A family adds the projector, which makes a token of each square of `merge` patches a side."""

    def __init__(self, config: Config, context: Context, merge: int) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        num_channels = config.integer("num_channels", 3)
        patch_size = config.integer("patch_size")
        image_size = config.integer("image_size")
        epsilon = config.number("layer_norm_eps", 1e-6)
        self.context = context
        self.side = patches_a_side(config)
        self.shape = shape = VisionShape(
            hidden_size=hidden_size,
            num_heads=config.integer("num_attention_heads"),
            intermediate_size=config.integer("intermediate_size"),
            num_layers=config.integer("num_hidden_layers"),
            patch=(num_channels, patch_size, patch_size),
            merge=(merge, merge),
            position_table=(self.side**2,),
            epsilon=epsilon,
            merger_epsilon=epsilon,
        )
        crop = (num_channels, image_size, image_size)
        self.geometry = ImageGeometry(math.prod(shape.patch), shape.merge, "crops", crop, (self.side // merge) ** 2)
        self.patches = Dense(context, hidden_size, *shape.patch, min_bits=16)
        self.positions = declare_weight(self.side**2, hidden_size)
        self.blocks = build_blocks(config, context, shape)
        self.norm = LayerNorm(context, hidden_size, epsilon)

    def forward(self, pixels: Tensor, crop_counts: Tensor | None = None) -> list[Tensor]:
        """The embeddings of each image, from all their crops. By default each crop is an image."""
        images = pixels.split_with_sizes([1] * len(pixels) if crop_counts is None else crop_counts.tolist())
        kernels = self.context.kernels
        # All crops have one shape, so the later ones replay the first one's layers.
        replays = Replays(kernels.recorder if len(pixels) > 1 and self.context.device.type == "cpu" else None)
        with kernels.holding_threads():
            positions = self.position_embeddings().to(self.context.dtype)
            return [torch.cat([self._embed(crop, positions, replays) for crop in crops]) for crops in images]

    def position_embeddings(self) -> Tensor:
        """[patches, hidden_size], in the order of the crop's rows."""
        return self.positions

    def project(self, x: Tensor) -> Tensor:
        """A crop's tokens, from its patches [patches, hidden_size]."""
        raise NotImplementedError

    def _embed(self, crop: Tensor, positions: Tensor, replays: Replays) -> Tensor:
        context = self.context
        x = self.patches(cut_into_patches(crop.to(context.device, context.dtype), self.shape.patch[-1]), "residual")
        context.kernels.scale(x, positions, addend=x)
        return self.project(replays.run(x.shape, lambda: self._layers(x), recurs=True))

    def _layers(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            block(x)
        out: Tensor = self.norm(x, x)
        return out
