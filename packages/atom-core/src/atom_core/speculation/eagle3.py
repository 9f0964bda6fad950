"""Recognizes the config of an EAGLE3 head, and fits it to a target."""

from collections.abc import Mapping, Sequence
from typing import Any

from atom_core.checkpoint.config import Config
from atom_core.errors import cannot_load
from atom_core.models.base.language_model import LanguageModel
from atom_core.registry import Architecture

ROW = Architecture("Eagle3", "atom_core.models.eagle3.model:Eagle3")
"""It is in no registry, since a head serves nothing alone."""
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_NOT_IMPLEMENTED: Mapping[str, Sequence[Any]] = {
    "norm_before_fc": [False],
    "fc_norm": [False],
    "norm_output": [False],
    "use_aux_hidden_state": [True],
    "parallel_drafting": [False],
}


def describes_head(config: Config) -> bool:
    """Whether this is the config of an EAGLE3 head, in any of its spellings."""
    names = [*config.architectures, config.text("speculators_model_type", "")]
    return config.has("draft_vocab_size") or any("eagle3" in name.lower() for name in names)


def fitted_config(stored: Config, target: LanguageModel, has_embeddings: bool) -> Config:
    """One spelling of a head's config, with what it needs of its target. It raises unless the two fit."""
    for section in (stored, stored.section("eagle_config")):
        section.require(_NOT_IMPLEMENTED)
    config = stored
    if stored.has("transformer_layer_config"):  # as the speculators library saves it
        own_values = {**stored.section("transformer_layer_config").values, "norm_before_residual": True}
        config = stored.with_defaults(own_values)

    width_key = config.first_of("target_hidden_size", "hidden_size") if has_embeddings else "hidden_size"
    sizes = {"vocab_size": target.vocab_size, width_key: target.hidden_size, "target_hidden_size": target.hidden_size}
    for key, size in sizes.items():
        if config.integer(key, size) != size:
            raise config.invalid(key, f"the target's is {size}")
    return config.with_values(
        {
            "vocab_size": config.integer("draft_vocab_size", target.vocab_size),
            "target_vocab_size": target.vocab_size,
            "target_hidden_size": target.hidden_size,
            "tapped_layers": _tapped_layers(config, target.num_layers),
            "has_embeddings": has_embeddings,
            "tie_word_embeddings": False,
        }
    )


def _tapped_layers(config: Config, num_layers: int) -> list[int]:
    """The target's layers whose inputs the head reads."""
    # In that section, as SGLang reads it, they name the layers whose outputs those are.
    by_output = [layer + 1 for layer in config.section("eagle_config").integers(_LAYER_IDS, [])]
    layers = config.integers(_LAYER_IDS, by_output) or [2, num_layers // 2, num_layers - 3]
    if not 0 <= min(layers) <= max(layers) <= num_layers:
        raise cannot_load(
            f"it reads the layers {layers}, and the target has {num_layers}", "Use a head that was made for it."
        )
    return layers
