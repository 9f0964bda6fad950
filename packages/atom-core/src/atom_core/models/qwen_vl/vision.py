"""The vision encoders of Qwen2-VL and Qwen2.5-VL, which have RoPE and no learned positions."""

import math

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.features import Feature
from atom_core.layers.attention.rope import cos_sin_of
from atom_core.layers.context import Context
from atom_core.layers.norm import LayerNorm
from atom_core.layers.vision.encoder import PatchGridEncoder, axial_frequencies, block_order
from atom_core.layers.vision.vit import (
    Dense,
    NormedMLP,
    PatchRMSNorm,
    VisionShape,
    activation_name,
    build_blocks,
    build_gated_blocks,
)
from atom_core.runtime.images import ImageGeometry


def _shape(config: Config, hidden_size: int, intermediate_size: int) -> VisionShape:
    patch_size = config.integer("patch_size", 14)
    merge = config.integer("spatial_merge_size", 2)
    return VisionShape(
        hidden_size=hidden_size,
        num_heads=config.integer("num_heads", 16),
        intermediate_size=intermediate_size,
        num_layers=config.integer("depth", 32),
        patch=(config.integer("in_channels", 3), config.integer("temporal_patch_size", 2), patch_size, patch_size),
        merge=(merge, merge),
        position_table=(),
        epsilon=1e-6,
        merger_epsilon=1e-6,
    )


class _Encoder(PatchGridEncoder):
    """All but the blocks. Patches arrive one token's after another's."""

    blocks: nn.ModuleList

    def __init__(
        self,
        config: Config,
        context: Context,
        shape: VisionShape,
        norm: type[LayerNorm | PatchRMSNorm],
        out_features: int,
    ) -> None:
        super().__init__()
        context.require(Feature.VISION_VARIANTS, "the vision encoders of Qwen2-VL and Qwen2.5-VL")
        self.context = context
        self.shape = shape
        self.geometry = ImageGeometry(math.prod(shape.patch), shape.merge)
        self.patches = Dense(context, shape.hidden_size, *shape.patch, bias=False, min_bits=16)
        self.frequencies = axial_frequencies(config, context, shape.head_dim)
        merged_size = shape.hidden_size * math.prod(shape.merge)
        merger_norm = norm(context, shape.hidden_size, shape.merger_epsilon)
        self.merger = NormedMLP(context, merger_norm, merged_size, merged_size, out_features)

    def _cos_sin(self, height: int, width: int) -> Tensor:
        order = block_order(height, width, self.shape.merge)
        radians = torch.stack([order // width, order % width], dim=1)[..., None] * self.frequencies
        return cos_sin_of(radians.flatten(1))


class Qwen2Encoder(_Encoder):
    """A plain ViT."""

    def __init__(self, config: Config, context: Context, out_features: int) -> None:
        hidden_size = config.integer("embed_dim", 1280)
        shape = _shape(config, hidden_size, int(hidden_size * config.number("mlp_ratio", 4)))
        super().__init__(config, context, shape, LayerNorm, out_features)
        self.blocks = build_blocks(config, context, shape, default_activation="quick_gelu")

    def embed(self, pixels: Tensor, height: int, width: int) -> Tensor:
        cos_sin = self._cos_sin(height, width)
        x = self.patches(pixels.contiguous())
        for block in self.blocks:
            x = block(x, cos_sin)
        out: Tensor = self.merger(x)
        return out


class WindowedEncoder(_Encoder):
    """Qwen2.5-VL's has RMSNorm and SwiGLU, and in most layers a patch sees only its own square window."""

    def __init__(self, config: Config, context: Context, out_features: int) -> None:
        shape = _shape(config, config.integer("hidden_size", 3584), config.integer("intermediate_size", 3420))
        super().__init__(config, context, shape, PatchRMSNorm, out_features)
        self.blocks = build_gated_blocks(context, shape, activation_name(config, "hidden_act", "silu"), bias=True)
        self.full_layers = config.integers("fullatt_block_indexes", [7, 15, 23, 31])
        self.window = config.integer("window_size", 112) // (shape.patch[-1] * shape.merge[0])
        """Its side, in tokens."""
        if not self.window:
            raise config.invalid("window_size", "must hold the patches of a token")

    def embed(self, pixels: Tensor, height: int, width: int) -> Tensor:
        merge_height, merge_width = self.shape.merge
        rows, columns = (torch.arange(side) // self.window for side in (height // merge_height, width // merge_width))
        windows = (rows[:, None] * (columns[-1] + 1) + columns).flatten()
        # With each window's patches together, a window is one of several sequences that lie end to end.
        token_order = windows.argsort(stable=True)
        order = torch.arange(height * width).view(len(windows), -1)[token_order].flatten()
        window_ends = windows.bincount().cumsum(0) * merge_height * merge_width
        cos_sin = self._cos_sin(height, width)[order]
        x = self.patches(pixels[order])
        for layer, block in enumerate(self.blocks):
            x = block(x, cos_sin, window_ends=None if layer in self.full_layers else window_ends)
        out: Tensor = self.merger(x)
        return out[token_order.argsort()]
