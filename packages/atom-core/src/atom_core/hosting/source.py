"""The checkpoint that a host was asked to serve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atom_core import registry
from atom_core.backbone import Backbone
from atom_core.checkpoint import formats
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import CONFIG, locate
from atom_core.checkpoint.plan import bind_random, plan_load
from atom_core.layers.causal_lm import CausalLM

if TYPE_CHECKING:
    import torch

_HIDDEN = "atom_weight_format"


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

    def screen_config(self, read: Callable[[], Any]) -> Any:
        """The transformers config that the host's `read` returns, judged by the core before the host sees it.

        Otherwise the host's own errors, or its fallback to transformers' model, would come first. The weight format
        is moved out of the host's sight: it would look for GPU kernels, and refuse float32 activations.
        """
        try:
            hf_config = read()
        except Exception:
            if (stored := self._stored_config()) is not None:
                _judge(stored)
            raise
        if alias := _judge(Config(hf_config.to_dict())).alias:
            hf_config.architectures = [alias]
        hidden = dict(getattr(hf_config, _HIDDEN, {}))
        for config in (hf_config.get_text_config(), hf_config):
            hidden |= {key: vars(config).pop(key) for key in formats.KEYS if vars(config).get(key)}
        setattr(hf_config, _HIDDEN, hidden)
        return hf_config

    def build(self, backbone: Backbone, screened: Mapping[str, Any], dtype: "torch.dtype") -> CausalLM:
        """From the values of a screened config rather than from the file, so that the host's overrides apply."""
        values = dict(screened)
        values |= values.pop(_HIDDEN, {})
        if (stored := self._stored_config()) is not None:
            # An override of the RoPE section replaces all of it, which would drop the checkpoint's base.
            theta = stored.section("rope_parameters").values.get("rope_theta", stored.values.get("rope_theta"))
            if theta:
                values.setdefault("rope_theta", theta)
        return backbone.build(Config(values), dtype)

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
