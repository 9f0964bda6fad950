"""Pixtral's vision encoder (Agrawal et al., 2024), with Mistral 3's projector."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.stored_rope import has_interleaved_rows
from atom_core.kernels.features import Feature
from atom_core.layers.attention.rope import cos_sin_of
from atom_core.layers.context import Context
from atom_core.layers.vision.encoder import VisionEncoder, axial_frequencies, block_order, cut_into_patches
from atom_core.layers.vision.vit import Dense, PatchRMSNorm, VisionShape, activate, activation_name, build_gated_blocks
from atom_core.runtime.images import ImageGeometry

PIXTRAL_RENAMES = {
    "^vision_encoder.vision_tower.": "vision_encoder.",
    "^vision_encoder.multi_modal_projector.": "vision_encoder.",
    ".patch_conv.": ".patches.",
    ".transformer.layers.": ".blocks.",
    ".attention_norm.": ".norm.",
    ".attention.o_proj.": ".out.",
    ".attention.": ".qkv.",
    ".ffn_norm.": ".mlp.norm.",
    **{f".feed_forward.{part}_proj.": f".mlp.{part}." for part in ("gate", "up", "down")},
    ".patch_merger.merging_layer.": ".merger.",
}


class PixtralEncoder(VisionEncoder):
    """A ViT with 2-D RoPE and gated MLPs, at each image's own resolution. `norm_epsilon` is the language model's."""

    def __init__(self, whole: Config, context: Context, out_features: int, norm_epsilon: float) -> None:
        super().__init__()
        context.require(Feature.VISION_VARIANTS, "Mistral 3's vision encoder")
        config = whole.section("vision_config")
        config.require({"model_type": ["pixtral"]})
        hidden_size = config.integer("hidden_size", 1024)
        patch_size = config.integer("patch_size", 16)
        merge = whole.integer("spatial_merge_size", 2)
        self.context = context
        self.shape = shape = VisionShape(
            hidden_size=hidden_size,
            num_heads=config.integer("num_attention_heads", 16),
            intermediate_size=config.integer("intermediate_size", 4096),
            num_layers=config.integer("num_hidden_layers", 24),
            patch=(config.integer("num_channels", 3), patch_size, patch_size),
            merge=(merge, merge),
            position_table=(),
            epsilon=1e-5,
            merger_epsilon=norm_epsilon,
        )
        whole.require({"vision_feature_layer": [-1, shape.num_layers]})
        self.geometry = ImageGeometry(math.prod(shape.patch), shape.merge, "whole", shape.patch)
        self.patches = Dense(context, hidden_size, *shape.patch, bias=False, min_bits=16)
        self.ln_pre = PatchRMSNorm(context, hidden_size, shape.epsilon)
        self.blocks = build_gated_blocks(context, shape, activation_name(config, "hidden_act", "gelu"), bias=False)
        self.interleaved = has_interleaved_rows(config)
        # The two axes take turns at the frequencies of a whole head.
        self.frequencies = axial_frequencies(config, context, shape.head_dim, num_axes=1).view(-1, 2).T

        bias = whole.flag("multimodal_projector_bias", False)
        self.norm = PatchRMSNorm(context, hidden_size, shape.merger_epsilon)
        self.merger = Dense(context, hidden_size, hidden_size * merge**2, bias=False)
        self.linear_1 = Dense(context, out_features, hidden_size, bias=bias)
        self.activation = activation_name(whole, "projector_hidden_act", "gelu")
        self.linear_2 = Dense(context, out_features, out_features, bias=bias)

    def forward(self, pixels: Tensor | Sequence[Tensor], sizes: Tensor | None = None) -> list[Tensor]:
        """The embeddings of each image [channels, height, width]. With their `sizes`, images may be padded."""
        if sizes is not None:
            pixels = [image[:, :height, :width] for image, (height, width) in zip(pixels, sizes, strict=True)]
        return [self._embed(image.to(self.context.device, self.context.dtype)) for image in pixels]

    def _embed(self, image: Tensor) -> Tensor:
        patch_size = self.shape.patch[-1]
        height, width = (side // patch_size for side in image.shape[1:])
        order = block_order(height, width, self.shape.merge)
        radians = torch.stack([order // width, order % width], dim=1)[..., None] * self.frequencies
        cos_sin = cos_sin_of(radians.flatten(1))
        x = self.patches(cut_into_patches(image, patch_size)[order])
        self.ln_pre(x, x)
        for block in self.blocks:
            x = block(x, cos_sin, self.interleaved)
        # The merger takes one channel of all of a token's patches, and then the next.
        squares = self.norm(x, x).unflatten(0, (-1, math.prod(self.shape.merge))).mT.flatten(1)
        hidden = self.linear_1(self.merger(squares))
        activate(self.context, hidden, self.activation)
        out: Tensor = self.linear_2(hidden)
        return out
