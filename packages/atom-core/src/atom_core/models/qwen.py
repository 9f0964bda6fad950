"""Qwen2 and Qwen3, and their MoEs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.experts import Stacks
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.kernels.moe import Routing
from atom_core.layers.attention.gqa import Attention, layer_window
from atom_core.layers.context import Context
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import RMSNorm
from atom_core.layers.pooling import Classifier, LinearClassifier
from atom_core.models.llama import Llama


class Qwen2(Llama):
    """Llama with biases on queries, keys and values, and optionally a window in its later layers."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return Attention(config, context, qkv_bias=True, window=self.window(config, layer))

    def window(self, config: Config, layer: int) -> int | None:
        if not config.flag("use_sliding_window", False):
            return None
        return layer_window(config, layer, slides_by_default=layer >= config.integer("max_window_layers", minimum=0))


class Qwen2Reward(Qwen2):
    """Qwen2.5-Math's reward model, whose head is a small MLP."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"is_causal": [True]}
    renames: ClassVar[Mapping[str, str]] = {"^score.0.": "classifier.dense.", "^score.2.": "classifier.out_proj."}
    num_labels = 1

    def build_classifier(self, config: Config, context: Context) -> Classifier:
        labels = {"id2label": None, "num_labels": self.num_labels}  # whatever the config says
        return LinearClassifier(config.with_values(labels), context, activation="relu")


class Qwen2ProcessReward(Qwen2Reward):
    """Its process reward model, which tells whether each step of a solution is wrong or right."""

    num_labels = 2


class Qwen2Moe(Qwen2):
    """Qwen2 with experts, and a shared one behind a gate. Qwen1.5-MoE is one."""

    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "num_key_value_heads": 16, "num_experts_per_tok": 4}
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"use_sliding_window": [False], "qkv_bias": [True]}
    renames: ClassVar[Mapping[str, str]] = {".shared_expert.": ".shared_experts."}

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if _is_dense(config, layer):
            return super().mlp(config, context, layer)
        return MoE(
            config,
            context,
            Routing(renormalize=config.flag("norm_topk_prob", False)),
            config.integer("moe_intermediate_size"),
            shared_intermediate_size=config.integer("shared_expert_intermediate_size"),
            shared_gate=True,
        )


class Qwen3(Qwen2):
    """Qwen2 with a norm on each head of queries and keys, in place of the biases."""

    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        bias = config.flag("attention_bias", False)
        return Attention(
            config, context, qkv_bias=bias, output_bias=bias, qk_norm=RMSNorm, window=self.window(config, layer)
        )


class Qwen3Moe(Qwen3):
    """Qwen3 with experts in all its layers, or in some."""

    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "num_key_value_heads": 4, "num_experts_per_tok": 8}
    stacks: ClassVar[Stacks] = "outputs first"

    def window(self, config: Config, layer: int) -> int | None:
        return layer_window(config, layer, slides_by_default=True) if config.flag("use_sliding_window", False) else None

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if _is_dense(config, layer):
            return super().mlp(config, context, layer)
        routing = Routing(renormalize=config.flag("norm_topk_prob", False))
        return MoE(config, context, routing, config.integer("moe_intermediate_size"), stacks=self.stacks)


def _is_dense(config: Config, layer: int) -> bool:
    return layer in config.integers("mlp_only_layers", []) or (layer + 1) % config.integer("decoder_sparse_step", 1) > 0


def qwen2_config(keys: Keys) -> Values:
    """From a GGUF file's keys."""
    return settings.decoder(keys) | settings.model("Qwen2", "qwen2") | settings.grouped_query(keys)


def qwen3_config(keys: Keys) -> Values:
    """From a GGUF file's keys."""
    has_bias = settings.has_query_bias(keys)
    return (
        settings.decoder(keys)
        | settings.model("Qwen3", "qwen3")
        | settings.grouped_query(keys)
        | {"attention_bias": has_bias}
    )


def qwen_experts(keys: Keys) -> Values:
    """The routed experts of a GGUF file, and the layers that have none."""
    layers = range(keys.num_blocks)
    in_older_files = settings.mlp_size(keys) // max(1, keys.integer("expert_used_count"))
    return settings.experts(keys, "num_experts") | {
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", in_older_files),
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_up.weight" in keys.header.tensors],
    }


def _qwen2_moe_config(keys: Keys) -> Values:
    shared_size = keys.integer("expert_shared_feed_forward_length", keys.integer("feed_forward_length"))
    routing = {"norm_topk_prob": False, "shared_expert_intermediate_size": shared_size}
    return qwen2_config(keys) | settings.model("Qwen2Moe", "qwen2_moe") | qwen_experts(keys) | routing


def qwen3_moe_config(keys: Keys) -> Values:
    """From a GGUF file's keys."""
    keys.require("expert_shared_feed_forward_length", 0)
    return qwen3_config(keys) | settings.model("Qwen3Moe", "qwen3_moe") | qwen_experts(keys) | {"norm_topk_prob": True}


QWEN2_GGUF = GgufMapping(qwen2_config)
QWEN3_GGUF = GgufMapping(qwen3_config)
QWEN2_MOE_GGUF = GgufMapping(_qwen2_moe_config)
QWEN3_MOE_GGUF = GgufMapping(qwen3_moe_config)
