"""A checkpoint's config with its user's overrides, and without its host's.

A host parses config.json with a class of its own, which may drop keys, or put defaults in place of those it does not
know. So the file is the truth, and the overrides are laid over that.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from atom_core.checkpoint.config import FORMAT_KEYS
from atom_core.errors import UnsupportedError

Values = Mapping[str, Any]

_TEXT = "text_config"
_VISION = "vision_config"
_SECTIONS = (_TEXT, _VISION)
_OF_THE_WHOLE = ("architectures", "model_type", *_SECTIONS, *FORMAT_KEYS)

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
"""They may stand inside the RoPE section or beside it."""
_OF_EVERY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")

_SYNONYMS = (("n_routed_experts", "num_experts", "num_local_experts"),)
# transformers saves these lists, which then outrank the keys that it made them from.
_DERIVED_FROM = {
    "layer_types": (
        "use_sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "full_attention_interval",
        "compress_ratios",
    ),
    "no_rope_layers": ("no_rope_layer_interval",),
    "indexer_types": ("index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"),
    "mlp_layer_types": ("first_k_dense_replace", "moe_layer_freq", "num_hash_layers"),
}
# These act in a host, in its processor or on the draft head, so the model need not read them.
_OF_THE_HOST = {
    *_OF_THE_WHOLE,
    "auto_map",
    "dtype",
    "torch_dtype",
    "use_cache",
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "model_max_length",
    "seq_length",
    "is_matryoshka",
    "matryoshka_dimensions",
    "problem_type",
    "use_sep_token",
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
}


def values_of(hf_config: Any) -> dict[str, Any]:
    """What one of transformers' config objects holds, as config.json would spell it."""
    values: dict[str, Any] = json.loads(json.dumps(hf_config.to_dict(), default=str))
    for key in _SECTIONS:
        if hasattr(section := getattr(hf_config, key, None), "to_dict"):
            values[key] = values_of(section)
    # transformers keeps some keys under other names than the file does.
    return values | {alias: values[key] for alias, key in hf_config.attribute_map.items() if key in values}


def overlay(stored: Values, before: Values, after: Values) -> dict[str, Any]:
    """Applies whatever differs between two of a host's readings, for overrides that are given as a function."""
    return apply(stored, _changes(before, after))


def _changes(before: Values, after: Values) -> dict[str, Any]:
    changes: dict[str, Any] = {key: None for key in before if key not in after}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        is_section = key in _SECTIONS and isinstance(value, dict) and isinstance(before.get(key), dict)
        changes[key] = _changes(before[key], value) if is_section else value
    return changes


def apply(stored: Values, overrides: Values) -> dict[str, Any]:
    """Changes just what `overrides` names. The decoder's keys reach it from inside text_config or from outside."""
    outside = {key: value for key, value in overrides.items() if key not in _OF_THE_WHOLE}
    inside = _section(overrides, _TEXT)
    merged = {**stored, **{key: value for key, value in overrides.items() if key in _OF_THE_WHOLE}}
    if _section(overrides, _VISION):
        merged[_VISION] = {**_section(stored, _VISION), **overrides[_VISION]}
    if "hidden_size" not in _section(stored, _TEXT):
        return _apply_to_decoder(merged, {**outside, **inside}) | {_TEXT: stored.get(_TEXT)}
    # A key that appears in both places, such as tie_word_embeddings, changes in both.
    in_both = {key: value for key, value in inside.items() if key in stored and key not in _OF_THE_WHOLE}
    return merged | outside | in_both | {_TEXT: _apply_to_decoder(stored[_TEXT], {**outside, **inside})}


def _section(values: Values, key: str) -> dict[str, Any]:
    return section if isinstance(section := values.get(key), dict) else {}


def _apply_to_decoder(stored: Values, overrides: Values) -> dict[str, Any]:
    merged = dict(stored)
    changed = {key for key, value in overrides.items() if stored.get(key) != value}
    for derived, sources in _DERIVED_FROM.items():
        if changed.intersection(sources):
            merged.pop(derived, None)
    for synonyms in _SYNONYMS:
        for given in overrides.keys() & synonyms:
            merged |= dict.fromkeys(stored.keys() & synonyms, overrides[given])
    merged |= overrides
    has_rope_section = any(stored.get(key) for key in _ROPE_SECTIONS)
    if overrides.keys() & _ROPE_SECTIONS or (has_rope_section and overrides.keys() & _ROPE_KEYS):
        merged |= {"rope_scaling": None, "rope_parameters": _rope_section(stored, overrides)}
    return merged


def _rope_section(stored: Values, overrides: Values) -> dict[str, Any]:
    """Both spellings of the section, and the keys beside it, as one `rope_parameters`."""
    section = _section(stored, "rope_parameters") | _with_rope_type(_section(stored, "rope_scaling"))
    given = {key: overrides[key] for key in _ROPE_KEYS if overrides.get(key) is not None}
    for key in overrides.keys() & _ROPE_SECTIONS:
        if not isinstance(overrides[key], dict | None):
            raise UnsupportedError(f"ATOM cannot apply the override of {key}. Give an object, or null for no scaling.")
        given |= overrides[key] or {"rope_type": "default"}

    if not (kinds := [key for key, value in section.items() if isinstance(value, dict)]):
        return _merge_rope(section, given)
    if not given.keys() <= set(kinds):
        raise UnsupportedError(
            "ATOM cannot tell which RoPE to override, since this model has one for each kind of layer. "
            f"Give the override inside rope_parameters, under {' or '.join(kinds)}."
        )
    return section | {kind: _merge_rope(section[kind], _section(given, kind)) for kind in given}


def _merge_rope(stored: Values, given: Values) -> dict[str, Any]:
    stored = _with_rope_type(stored)
    given = _with_rope_type(given)
    if "rope_type" in given and given["rope_type"] != stored.get("rope_type", "default"):
        stored = {key: stored[key] for key in _OF_EVERY_ROPE_TYPE if key in stored}
    return {**stored, **given}


def _with_rope_type(section: Values) -> dict[str, Any]:
    """Older configs call it `type`."""
    renamed = {key: value for key, value in section.items() if key != "type"}
    return {"rope_type": section["type"], **renamed} if "type" in section else renamed


def refuse_unused(stored: Values, overrides: Values, used_keys: Collection[str]) -> None:
    """Raises for an override that the model never read, unless it restates the file or turns a thing off."""
    restated = list(_leaves(stored))
    for key, value in _leaves(overrides):
        is_for_host = key in _OF_THE_HOST or key.endswith(("_token_id", "_token_ids"))
        if value and key not in used_keys and not is_for_host and (key, value) not in restated:
            raise UnsupportedError(
                f"ATOM refuses the override of {key}, because it would have no effect on this model. "
                "Check its spelling and any key that turns it on, or leave it out."
            )


def _leaves(values: Values) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value and key not in (_VISION, "auto_map", *FORMAT_KEYS):
            yield from _leaves(value)
        else:
            yield "rope_type" if key == "type" else key, value
