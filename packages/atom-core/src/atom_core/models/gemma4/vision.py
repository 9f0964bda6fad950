"""Gemma 4's vision encoder, whose layers are like those of its language model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.features import Feature
from atom_core.layers.attention.rope import cos_sin_of
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import UnitRMSNorm
from atom_core.layers.vision.encoder import VisionEncoder, axial_frequencies, block_order
from atom_core.layers.vision.vit import Dense, NormedGatedMLP, PatchRMSNorm, VisionShape, activation_name
from atom_core.runtime.images import ImageGeometry, padded_grid

VISION_RENAMES = {
    ".patch_embedder.input_proj.": ".patches.",
    ".patch_embedder.position_embedding_table": ".positions",
    ".encoder.layers.": ".blocks.",
    ".linear.": ".",
    ".input_layernorm.": ".norm.",
    ".self_attn.o_proj.": ".out.",
    ".self_attn.": ".qkv.",
    ".pre_feedforward_layernorm.": ".mlp.norm.",
    **{f".mlp.{part}_proj.": f".mlp.{part}." for part in ("gate", "up", "down")},
}


class ClippedDense(Dense):
    """Keeps its inputs and its outputs within the ranges that it was trained for."""

    def __init__(self, context: Context, out_features: int, *in_shape: int, bias: bool = True) -> None:
        super().__init__(context, out_features, *in_shape, bias=bias)
        self.input_min = declare_weight()
        self.input_max = declare_weight()
        self.output_min = declare_weight()
        self.output_max = declare_weight()

    def forward(self, x: Tensor, buffer: str | None = None) -> Tensor:
        out = super().forward(x.clamp(float(self.input_min), float(self.input_max)), buffer)
        return out.clamp_(float(self.output_min), float(self.output_max))


class _NormedHeads(nn.Module):
    """Queries, keys and values [patches, heads, head_dim], each with a norm."""

    def __init__(self, config: Config, context: Context, shape: VisionShape, dense: type[Dense]) -> None:
        super().__init__()
        self.head_dim = config.integer("head_dim", 64)
        num_kv_heads = config.integer("num_key_value_heads", 12)
        if shape.num_heads % num_kv_heads:
            raise config.invalid("num_key_value_heads", f"must divide the {shape.num_heads} attention heads")
        self.q_proj = dense(context, shape.num_heads * self.head_dim, shape.hidden_size, bias=False)
        self.k_proj = dense(context, num_kv_heads * self.head_dim, shape.hidden_size, bias=False)
        self.v_proj = dense(context, num_kv_heads * self.head_dim, shape.hidden_size, bias=False)
        self.q_norm = PatchRMSNorm(context, self.head_dim, shape.epsilon)
        self.k_norm = PatchRMSNorm(context, self.head_dim, shape.epsilon)
        self.v_norm = UnitRMSNorm(context, self.head_dim, shape.epsilon)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (project(x).unflatten(1, (-1, self.head_dim)) for project in projections)
        self.v_norm.in_place(values)
        return self.q_norm(queries, queries), self.k_norm(keys, keys), values


class SandwichBlock(nn.Module):
    """Attention among an image's patches and a gated MLP, each with a norm before it and one after."""

    def __init__(self, config: Config, context: Context, shape: VisionShape) -> None:
        super().__init__()
        dense = ClippedDense if config.flag("use_clipped_linears", False) else Dense
        activation = activation_name(config, "hidden_activation", "gelu_pytorch_tanh")
        self.context = context
        self.norm = PatchRMSNorm(context, shape.hidden_size, shape.epsilon)
        self.qkv = _NormedHeads(config, context, shape, dense)
        self.out = dense(context, shape.hidden_size, shape.num_heads * self.qkv.head_dim, bias=False)
        self.post_attention_layernorm = PatchRMSNorm(context, shape.hidden_size, shape.epsilon)
        self.mlp = NormedGatedMLP(context, shape, activation, bias=False, dense=dense)
        self.post_feedforward_layernorm = PatchRMSNorm(context, shape.hidden_size, shape.epsilon)

    def forward(self, x: Tensor, cos_sin_by_axis: Sequence[Tensor]) -> Tensor:
        """Each axis rotates one half of a head."""
        kernels = self.context.kernels
        queries, keys, values = self.qkv(self.norm(torch.empty_like(x), x))
        for heads in (queries, keys):
            for half, cos_sin in zip(heads.chunk(2, dim=2), cos_sin_by_axis, strict=True):
                kernels.rope(half, cos_sin)
        attention_out = torch.empty_like(queries)
        kernels.full_attention(attention_out, queries, keys, values, scale=1.0)
        update = self.out(attention_out)
        kernels.scale(x, self.post_attention_layernorm(update, update), addend=x)
        update = self.mlp(x)
        kernels.scale(x, self.post_feedforward_layernorm(update, update), addend=x)
        return x


class Gemma4Encoder(VisionEncoder):
    """It keeps an image's aspect ratio, and makes a token of the mean of each square of patches."""

    def __init__(self, config: Config, context: Context, out_features: int) -> None:
        super().__init__()
        context.require(Feature.VISION_VARIANTS, "Gemma 4's vision encoder")
        hidden_size = config.integer("hidden_size", 768)
        merge = config.integer("pooling_kernel_size", 3)
        epsilon = config.number("rms_norm_eps", 1e-6)
        longest_side = config.integer("position_embedding_size", 10240)
        self.context = context
        self.shape = shape = VisionShape(
            hidden_size=hidden_size,
            num_heads=config.integer("num_attention_heads", 12),
            intermediate_size=config.integer("intermediate_size", 3072),
            num_layers=config.integer("num_hidden_layers", 16),
            patch=(3 * config.integer("patch_size", 16) ** 2,),
            merge=(merge, merge),
            position_table=(2, longest_side),
            epsilon=epsilon,
            merger_epsilon=epsilon,
        )
        self.geometry = ImageGeometry(math.prod(shape.patch), shape.merge, "padded", longest_side=longest_side)
        self.patches = Dense(context, hidden_size, *shape.patch, bias=False, min_bits=16)
        self.positions = declare_weight(*shape.position_table, hidden_size)
        self.frequencies = axial_frequencies(config, context, config.integer("head_dim", 64), default_theta=100.0)
        self.blocks = nn.ModuleList(SandwichBlock(config, context, shape) for _ in range(shape.num_layers))
        self.standardizes = config.flag("standardize", False)
        if self.standardizes:
            self.std_bias = declare_weight(hidden_size)
            self.std_scale = declare_weight(hidden_size)
        self.projector_norm = UnitRMSNorm(context, hidden_size, shape.merger_epsilon)
        self.projector = Dense(context, out_features, hidden_size, bias=False)

    def forward(self, pixels: Tensor | Sequence[Tensor], places: Tensor | Sequence[Tensor]) -> list[Tensor]:
        """The embeddings of each image, from its patches and their places, as `padded_grid` takes those."""
        return [self._embed(patches, own_places) for patches, own_places in zip(pixels, places, strict=True)]

    def _embed(self, patches: Tensor, places: Tensor) -> Tensor:
        context = self.context
        if (grid := padded_grid(places)) is None:
            raise ValueError("An image's patches must be in the order of its rows.")
        order = block_order(*grid, self.shape.merge)
        columns, rows = places[order].T
        x = self.patches((2 * patches[order].float() - 1).to(context.dtype))
        x += self.positions[0, columns] + self.positions[1, rows]
        cos_sin_by_axis = [cos_sin_of(axis[:, None] * self.frequencies) for axis in (columns, rows)]
        for block in self.blocks:
            x = block(x, cos_sin_by_axis)
        # In float32, since the scale can overflow float16.
        pooled = x.unflatten(0, (-1, math.prod(self.shape.merge))).float().mean(1) * self.shape.hidden_size**0.5
        if self.standardizes:
            pooled = (pooled - self.std_bias) * self.std_scale
        self.projector_norm.in_place(pooled)
        out: Tensor = self.projector(pooled)
        return out
