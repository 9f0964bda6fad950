"""Reads the settings of a Dense module, which projects a pooled embedding."""

from dataclasses import dataclass
from pathlib import Path

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sentence_transformers.files import (
    ON_EMBEDDINGS,
    read_activation_name,
    read_module_settings,
    refuse_other_keys,
    require_values,
)

_KEYS = ("in_features", "out_features", "bias", "activation_function", "use_residual", *ON_EMBEDDINGS)


@dataclass(frozen=True)
class Dense:
    """A linear layer and an activation."""

    folder: str
    """It holds the weights."""
    in_features: int
    out_features: int
    bias: bool
    activation: str
    """A class in torch.nn."""
    residual: bool
    """Whether the input is added to the result, through a second matrix if their sizes differ."""


def read_dense(folder: Path, module: Config) -> Dense:
    """`module` is its entry in modules.json."""
    config = read_module_settings(folder, module, required=True)
    refuse_other_keys(config, _KEYS)
    require_values(config, ON_EMBEDDINGS)
    return Dense(
        str(folder / module.text("path")),
        config.integer("in_features"),
        config.integer("out_features"),
        bias=config.flag("bias", True),
        activation=read_activation_name(config, "activation_function") or "Tanh",
        residual=config.flag("use_residual", False),
    )
