"""Kimi-K3's stack. In place of one residual it keeps a sum for each block of layers, and blends those."""

from collections.abc import Callable

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.kernels.features import Feature
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.norm import RMSNorm
from atom_core.models.kimi_linear.ops import mix_residuals
from atom_core.runtime.step import Step


class Blend(ShardedModule):
    """From [tokens, blocks, hidden_size] to [tokens, hidden_size]. `proj` scores each block behind `norm`."""

    def __init__(self, like: RMSNorm) -> None:
        super().__init__()
        self.context = like.context
        self.epsilon = like.epsilon
        self.norm = declare_weight(len(like.weight))
        self.proj = declare_weight(1, len(like.weight))
        self.context.require(Feature.CUSTOM_OPS, "attention residuals")

    def shard(self, materializer: Materializer) -> None:
        self._query = materializer.tensor(self.norm).float() * materializer.tensor(self.proj)[0].float()
        del self.norm, self.proj

    def forward(self, blocks: Tensor) -> Tensor:
        out = self.context.buffers.residual(len(blocks), blocks.shape[2])
        self.context.kernels.custom(mix_residuals, out, blocks, self._query, self.epsilon)
        return out


class BlendingLayer(DecoderLayer):
    """A `DecoderLayer` with a `Blend` before each half. `BlendingDecoder` runs it."""

    def __init__(self, new_norm: Callable[[], RMSNorm], attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__(new_norm, attention, mlp)
        self.self_attention_res = Blend(self.input_layernorm)
        self.mlp_res = Blend(self.input_layernorm)


class BlendingDecoder(Decoder):
    """The embeddings are the first block. A new one starts every `attn_res_block_size` layers."""

    can_tap = False

    def __init__(self, config: Config, context: Context, new_layer: Callable[[int], nn.Module], norm: RMSNorm) -> None:
        context.require_one_stage("attention residuals")
        super().__init__(config, context, None, new_layer, norm)
        self.layers_per_block = config.integer("attn_res_block_size")
        self.output_attn_res = Blend(norm)
        self._block_residuals = context.buffers.named("block_residuals")

    def forward(self, residual: Tensor, positions: Tensor, step: Step) -> Tensor:
        kernels = self.context.kernels
        num_tokens, hidden_size = residual.shape
        num_blocks = 1 + -(-len(self.layers) // self.layers_per_block)
        all_blocks = self._block_residuals(num_tokens, num_blocks, hidden_size)
        blocks = all_blocks[:, :1]
        kernels.scale(blocks[:, 0], residual)
        for index, layer in enumerate(self.layers.values()):
            assert isinstance(layer, BlendingLayer)
            attention_out = layer.self_attn(layer.input_layernorm(layer.self_attention_res(blocks)), None, step)
            starts_block = index % self.layers_per_block == 0
            blocks = all_blocks[:, : blocks.shape[1] + starts_block]
            latest = blocks[:, -1]
            kernels.scale(latest, attention_out, addend=None if starts_block else latest)
            mlp_out = layer.mlp(layer.post_attention_layernorm(layer.mlp_res(blocks)))
            kernels.scale(latest, mlp_out, addend=latest)
        hidden: Tensor = self.norm(self.output_attn_res(blocks))
        return hidden
