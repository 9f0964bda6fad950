"""Gemma 2 and the language model of Gemma 3, from llama.cpp's files."""

from atom_core.checkpoint.gguf import restoring, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values

SANDWICH_NORMS = {**settings.POST_NORMS, "ffn_norm": "pre_feedforward_layernorm.{}"}
# No key holds the scale of the scores. By hidden size and heads, these two 27B models alone do not take a head's.
_SCORE_DIVISORS = {(4608, 32): 144, (5376, 32): 168}


def _gemma(keys: Keys) -> Values:
    values = settings.decoder(keys) | settings.grouped_query(keys)
    widths = (values["hidden_size"], values["num_attention_heads"])
    return values | {"query_pre_attn_scalar": _SCORE_DIVISORS.get(widths, values["head_dim"])}


def _gemma2(keys: Keys) -> Values:
    own = {
        "sliding_window": keys.integer("attention.sliding_window", 4096),
        "layer_types": settings.layer_types(keys, period=2),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }
    return settings.model("Gemma2", "gemma2") | _gemma(keys) | own


def _gemma3(keys: Keys) -> Values:
    values = settings.model("Gemma3", "gemma3_text") | _gemma(keys)
    if window := keys.integer("attention.sliding_window", 0):
        values["sliding_window"] = window
    return values | {
        "layer_types": settings.layer_types(keys, period=6 if window else 1),
        "rope_parameters": settings.rope_by_layer_kind(keys, values["rope_parameters"], sliding_base=10000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


GEMMA2 = GgufMapping(_gemma2, SANDWICH_NORMS, restore=restoring.centre_norms)
GEMMA3 = GgufMapping(_gemma3, SANDWICH_NORMS, restore=restoring.centre_norms)
