"""The sampling defaults of a GGUF file, which the converter takes from the model's generation_config.json."""

import logging
import math
from typing import Any

from atom_core.checkpoint.gguf.header import Header
from atom_core.checkpoint.gguf.keys import Keys

logger = logging.getLogger(__name__)

_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_REMEDY = "Remove that key with the gguf package's gguf-new-metadata, and send sampling settings with each request."
# Each key's name in generation_config.json, and its least and greatest value.
_NUMBERS = {
    "temp": ("temperature", 0.0, math.inf),
    "top_p": ("top_p", 1e-6, 1.0),
    "min_p": ("min_p", 0.0, 1.0),
    "penalty_repeat": ("repetition_penalty", 1e-6, math.inf),
}


def sampling_defaults(header: Header) -> dict[str, Any]:
    """The keys for generation_config.json. A sampler that only llama.cpp has must be off."""
    keys = Keys(header, "general.sampling", _REMEDY)
    values: dict[str, Any] = {}
    for key, (name, least, greatest) in _NUMBERS.items():
        if keys.has(key):
            values[name] = round(keys.number(key), 6)
            if not least <= values[name] <= greatest:
                keys.require(key)
    if (top_k := keys.integer("top_k", 0)) > 0:
        values["top_k"] = top_k
    keys.require("mirostat", 0)
    keys.require("xtc_probability", 0)
    keys.ignore("mirostat_tau", "mirostat_eta", "xtc_threshold")
    if values.get("repetition_penalty", 1) == 1:
        keys.ignore("penalty_last_n")
    keys.require("penalty_last_n", -1)  # the hosts penalize over the whole context
    keys.refuse_unread()
    return (values | {"do_sample": True} if values else {}) | _suppressed_tokens(header)


def _suppressed_tokens(header: Header) -> dict[str, Any]:
    """Gemma 4 Unified has some. The hosts pass over this key, as they do in its safetensors checkpoint."""
    if not header.metadata.get(_SUPPRESSED):
        return {}
    ids = header.get_list(_SUPPRESSED, int)
    message = "%s asks never to sample the tokens %.100s, which no host does by default. A logit_bias bars them."
    logger.warning(message, header.path, ids)
    return {"suppress_tokens": ids}
