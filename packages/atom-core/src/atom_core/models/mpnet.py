"""MPNet (Song et al., 2020)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.kernels.arguments import Angles
from atom_core.layers.attention.gqa import attend_bidirectionally
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.encoder import BertAttention, Encoder
from atom_core.models.base.encoder_model import CLASSIFIER_RENAMES, EMBEDDING_RENAMES, EncoderModel
from atom_core.models.bert import LAYER_RENAMES
from atom_core.runtime.step import Step

# transformers reads none of these three from the config.
_NUM_BUCKETS = 32
_MAX_DISTANCE = 128
_PADDING_ID = 1


class RelativeBias(ShardedModule):
    """T5's (Raffel et al., 2020): each head has a bias for each bucket of distances. All layers share it."""

    table: Tensor
    """This rank's, as `packed_attention` takes it, once the weights are bound."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__()
        num_heads = config.integer("num_attention_heads")
        self.weight = declare_weight(config.integer("relative_attention_num_buckets", minimum=_NUM_BUCKETS), num_heads)
        self._local_heads = context.groups.tp.share(num_heads, "attention heads")

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "weight", materializer)
        self.table = self.weight[_buckets()].T[list(self._local_heads)].float().contiguous()


def _buckets() -> Tensor:
    """Of each distance within _MAX_DISTANCE. On each side, half are exact, and the rest grow by a constant factor."""
    distances = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
    lengths = distances.abs()
    per_side = _NUM_BUCKETS // 2
    num_exact = per_side // 2
    # In float32 and in transformers' order, since some lengths lie just on a bucket's edge.
    share = (lengths.clamp(min=num_exact) / num_exact).log() / math.log(_MAX_DISTANCE / num_exact)
    coarse = (num_exact + (share * (per_side - num_exact)).long()).clamp(max=per_side - 1)
    return lengths.where(lengths < num_exact, coarse) + per_side * (distances > 0)


class BiasedAttention(BertAttention):
    """Its scores get the model's `RelativeBias`."""

    def __init__(self, config: Config, context: Context, bias: RelativeBias) -> None:
        super().__init__(config, context)
        self._shared = (bias,)  # in a tuple, or it would become a part of this module

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Angles, step: Step) -> Tensor:
        (bias,) = self._shared
        return attend_bidirectionally(self.context, step, queries, keys, values, self.scale, distance_bias=bias.table)


class MPNet(EncoderModel):
    """RoBERTa with no types of token, and with a bias by distance in its attention."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "relative_attention_num_buckets": _NUM_BUCKETS,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {**EncoderModel.fixed, "hidden_act": ["gelu"]}
    renames: ClassVar[Mapping[str, str]] = {
        "^mpnet.": "",
        **EMBEDDING_RENAMES,
        **LAYER_RENAMES,
        **{f".attention.attn.{letter}.": f".self_attn.{letter}_proj." for letter in "qkvo"},
        ".attention.LayerNorm.": ".attention_norm.",
        "^encoder.relative_attention_bias.": "relative_bias.",
        **CLASSIFIER_RENAMES,
    }

    def build_decoder(self, config: Config, context: Context) -> Encoder:
        self.relative_bias = RelativeBias(config, context)
        return super().build_decoder(config.with_values({"type_vocab_size": 0}), context)

    def padding_id(self, config: Config) -> int:
        return _PADDING_ID

    def attention(self, config: Config, context: Context) -> nn.Module:
        return BiasedAttention(config, context, self.relative_bias)
