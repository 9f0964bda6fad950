"""A checkpoint's config with its user's overrides, and without its host's.

A host parses config.json with a class of its own, which may drop keys, or put defaults in place of those it does not
know. So the file is the truth, and only what changes between two of the host's readings is laid over it.
"""

import json
from collections.abc import Mapping
from typing import Any

Values = Mapping[str, Any]

_SECTIONS = ("text_config", "vision_config")


def values_of(hf_config: Any) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(json.dumps(hf_config.to_dict(), default=str))
    for key in _SECTIONS:
        if hasattr(section := getattr(hf_config, key, None), "to_dict"):
            values[key] = values_of(section)
    # transformers keeps some keys under other names than the file does.
    return values | {alias: values[key] for alias, key in hf_config.attribute_map.items() if key in values}


def overlay(stored: Values, before: Values, after: Values) -> dict[str, Any]:
    changes = {key: value for key, value in after.items() if key not in before or before[key] != value}
    for key in _SECTIONS:
        if key in changes and all(isinstance(values.get(key), dict) for values in (stored, before, after)):
            changes[key] = overlay(stored[key], before[key], after[key])
    merged = {key: value for key, value in stored.items() if key in after or key not in before}
    rope = stored.get("rope_parameters")
    if "rope_parameters" in changes or "rope_scaling" in changes:
        # An override replaces the section under both of its spellings, but keeps the checkpoint's base.
        merged |= {"rope_parameters": None, "rope_scaling": None}
        if isinstance(rope, dict) and "rope_theta" in rope:
            merged["rope_theta"] = rope["rope_theta"]
    elif "rope_theta" in changes and isinstance(rope, dict):
        merged["rope_parameters"] = rope | {"rope_theta": changes["rope_theta"]}
    return merged | changes
