"""The checkpoint that a host was asked to serve."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from atom_core import registry
from atom_core.checkpoint import formats
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import CONFIG, locate
from atom_core.checkpoint.plan import bind_random, plan_load
from atom_core.errors import CheckpointError
from atom_core.hosting.overrides import overlay, values_of
from atom_core.layers.causal_lm import CausalLM

_SCREENED = "atom_screened"


@dataclass(frozen=True)
class Source:
    model: str
    """A folder or a hub name."""
    revision: str | None = None
    cache_dir: str | None = None
    token: str | bool | None = None
    random_weights: bool = False

    def folder(self, weights: bool = True) -> Path:
        return locate(self.model, revision=self.revision, cache_dir=self.cache_dir, token=self.token, weights=weights)

    def screen_config(self, read: Callable[[], Any], read_plain: Callable[[], Any] | None = None) -> Any:
        """The transformers config that the host's `read` returns, judged by the core before the host sees it.

        Otherwise the host's own errors, or its fallback to transformers' model, would come first. The weight format
        is moved out of the host's sight: it would look for GPU kernels, and refuse float32 activations.
        If the user gave overrides, `read_plain` reads without them.
        """
        try:
            hf_config = read()
        except Exception:
            if (stored := self._stored_config()) is not None:
                _judge(stored)
            raise
        if hasattr(hf_config, _SCREENED):
            return hf_config
        values = self._values(hf_config, read_plain)
        # A host reads the same file again for the draft head, under that one's name.
        if registry.head_names().isdisjoint(Config(values).architectures) and (alias := _judge(Config(values)).alias):
            hf_config.architectures = [alias]
        for config in (hf_config.get_text_config(), hf_config):
            for key in formats.KEYS:
                vars(config).pop(key, None)
        return _marked(hf_config, values)

    def note_config(self, read: Callable[[], Any], read_plain: Callable[[], Any] | None = None) -> Any:
        """As `screen_config`, but it judges and hides nothing, so that the host's own model can still serve."""
        hf_config = read()
        with contextlib.suppress(CheckpointError):
            _marked(hf_config, self._values(hf_config, read_plain))
        return hf_config

    def _values(self, hf_config: Any, read_plain: Callable[[], Any] | None) -> dict[str, Any]:
        values, stored = values_of(hf_config), self._stored_config()
        if stored is None:
            return values
        # A host may have found the weight format in another file.
        found = {key: values[key] for key in formats.KEYS if values.get(key)}
        return found | overlay(stored.values, values_of(read_plain()) if read_plain else values, values)

    def check(self, model: CausalLM) -> None:
        """Try the load plan. Call this in the host's front process, where an error still reaches the caller."""
        if not self.random_weights:
            plan_load(model, self.folder())

    def load(self, model: CausalLM) -> None:
        if self.random_weights:
            bind_random(model, model.context.device, model.context.dtype)
        else:
            plan_load(model, self.folder()).bind(model.context.device)

    def _stored_config(self) -> Config | None:
        folder = self.folder(weights=False)
        return Config.read(folder) if (folder / CONFIG).exists() else None


def _judge(config: Config) -> registry.Architecture:
    row = registry.find(config.architectures)
    formats.read_weight_format(config)
    return row


def _marked(hf_config: Any, values: dict[str, Any]) -> Any:
    setattr(hf_config, _SCREENED, json.dumps([values, values_of(hf_config)]))
    return hf_config


def screened_config(hf_config: Any, later_overrides: bool = False) -> Config:
    """What to build a model from. With `later_overrides`, changes since `screen_config` count as the user's."""
    if not hasattr(hf_config, _SCREENED):
        raise CheckpointError(f"ATOM could not read this model's {CONFIG}.")
    values, then = json.loads(getattr(hf_config, _SCREENED))
    return Config(overlay(values, then, then | values_of(hf_config)) if later_overrides else values)
