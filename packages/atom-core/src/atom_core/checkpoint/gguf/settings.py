"""Readers for the keys that many families share, from which each one's mapping makes its config."""

import math

from atom_core.checkpoint import limits, stored_rope
from atom_core.checkpoint.gguf.header import Header
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import Values
from atom_core.errors import cannot_load

ROPE_FACTORS = "rope_freqs.weight"
"""The tensor that Llama 3's RoPE scaling is stored as."""
POST_NORMS = {"post_attention_norm": "post_attention_layernorm.{}", "post_ffw_norm": "post_feedforward_layernorm.{}"}
"""For a mapping's `in_layers`."""


def model(class_name: str, model_type: str) -> Values:
    """The keys that name a family."""
    return {"architectures": [f"{class_name}ForCausalLM"], "model_type": model_type}


def decoder(keys: Keys, intermediate_size: int | None = None, rope_parameters: Values | None = None) -> Values:
    """What every decoder has. A family whose files hold the two arguments otherwise reads them itself."""
    tensors = keys.header.tensors
    if "token_embd.weight" not in tensors:
        raise cannot_load(f"{keys.header.path} lacks token_embd.weight")
    keys.ignore("vocab_size", "attention.layer_norm_epsilon")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": keys.num_blocks,
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": intermediate_size or mlp_size(keys),
        "num_attention_heads": keys.where_present("attention.head_count"),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters or rope(keys),
    } | _rope_factors(keys.header)


def mlp_size(keys: Keys) -> int:
    """An MoE that has no dense MLP, such as Qwen3.5's, may give only the size of its experts."""
    has_only_experts = keys.has("expert_feed_forward_length") and not keys.has("feed_forward_length")
    return keys.integer("expert_feed_forward_length" if has_only_experts else "feed_forward_length")


def rope(keys: Keys) -> Values:
    """`rope_parameters`, for the types that need no tensor."""
    keys.require("rope.scaling.type", "none", "linear", "yarn")
    keys.require("rope.scaling.attn_factor", 1)
    keys.require("rope.scaling.yarn_ext_factor", 1)
    keys.ignore("rope.scaling.finetuned")
    kind = keys.text("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)) or 1.0
    original = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    parameters: Values = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    if kind == "linear" and factor != 1:
        parameters |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        parameters |= {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        }
        # The converter writes this from either of two keys, of which one replaces YaRN's gain and one multiplies it.
        usual_gain = 1 + 0.1 * math.log(max(factor, 1))
        if not math.isclose(keys.number("rope.scaling.yarn_attn_factor", usual_gain), usual_gain, rel_tol=1e-6):
            keys.require("rope.scaling.yarn_attn_factor")
    return parameters


def rope_by_layer_kind(keys: Keys, full: Values, sliding_base: float) -> Values:
    """`rope_parameters` of a model whose sliding layers are never scaled. Their base may have a key of its own."""
    sliding = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", sliding_base)}
    return {"full_attention": full, "sliding_attention": sliding}


def _rope_factors(header: Header) -> Values:
    return {stored_rope.DIVISORS_KEY: short_list(header, ROPE_FACTORS)} if ROPE_FACTORS in header.tensors else {}


def short_list(header: Header, name: str) -> tuple[float, ...]:
    """A setting that is stored as a tensor, with a number for each of RoPE's frequencies."""
    return header.floats(name, limits.HEAD_DIM_OR_RANK)


def grouped_query(keys: Keys) -> Values:
    """The heads of GQA, which RoPE turns whole."""
    heads = head_sizes(keys)
    keys.require("rope.dimension_count", heads["head_dim"])
    return heads


def partly_rotated(keys: Keys, values: Values) -> Values:
    """A decoder's `values`, with heads of GQA of which RoPE may turn only the first channels."""
    heads = head_sizes(keys)
    factor = {
        "partial_rotary_factor": share(keys.integer("rope.dimension_count", heads["head_dim"]), heads["head_dim"])
    }
    return values | heads | factor | {"rope_parameters": values["rope_parameters"] | factor}


def share(part: int, whole: int) -> float:
    """A factor that gives `part` back when its product with `whole` is rounded down, as configs have it."""
    factor = part / max(1, whole)
    return factor if int(whole * factor) == part else math.nextafter(factor, math.inf)


def head_sizes(keys: Keys) -> Values:
    """The heads of GQA, whatever RoPE does with them."""
    num_heads = keys.where_present("attention.head_count")
    head_dim = keys.integer("attention.key_length", keys.integer("embedding_length") // max(1, num_heads))
    keys.require("attention.value_length", head_dim)
    return {"head_dim": head_dim, "num_key_value_heads": keys.where_present("attention.head_count_kv", num_heads)}


def layer_types(keys: Keys, period: int) -> list[str]:
    """Which layers have the window. Unless the file says otherwise, all but the last of each `period` do."""
    key = "attention.sliding_window_pattern"
    if keys.has_integer(key):
        slides = _all_but_last_of_each(keys.integer(key), keys.num_blocks)
    else:
        slides = keys.per_layer(key, bool, _all_but_last_of_each(period, keys.num_blocks))
    return ["sliding_attention" if one else "full_attention" for one in slides]


def rope_layers(keys: Keys, period: int) -> list[int]:
    """A 1 for each layer with RoPE. Unless the file says otherwise, all but the last of each `period` have it."""
    return list(
        map(int, keys.per_layer("attention.rope_pattern", bool, _all_but_last_of_each(period, keys.num_blocks)))
    )


def _all_but_last_of_each(period: int, num_layers: int) -> list[bool]:
    return [period <= 0 or (layer + 1) % period != 0 for layer in range(num_layers)]


def has_query_bias(keys: Keys) -> bool:
    """Whether the queries have a bias, alone or fused with those of the keys and values."""
    return any(f"blk.0.{module}.bias" in keys.header.tensors for module in ("attn_q", "attn_qkv"))


def paired_channels(keys: Keys) -> Values:
    """The converter reorders the rows of these models' queries and keys, so that RoPE pairs up neighbours."""
    tensors = keys.header.tensors
    return grouped_query(keys) | {
        stored_rope.INTERLEAVED_KEY: True,
        "attention_bias": has_query_bias(keys),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def experts(keys: Keys, count_key: str) -> Values:
    """How many experts there are, under the family's key, and how many a token takes."""
    return {count_key: keys.integer("expert_count"), "num_experts_per_tok": keys.integer("expert_used_count")}


def indexer(keys: Keys) -> Values:
    """The sizes of DeepSeek's indexer."""
    return {
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
    }


def draft_layers(keys: Keys) -> Values:
    """A file counts the layers of an MTP head among its blocks, after the model's own."""
    count = keys.integer("nextn_predict_layers", 0)
    if count and not any(name.startswith("blk.0.") for name in keys.header.tensors):
        raise cannot_load(f"{keys.header.path} holds only a model's MTP head", "Give the model's own file.")
    return {"num_hidden_layers": keys.num_blocks - count, "num_nextn_predict_layers": count}
