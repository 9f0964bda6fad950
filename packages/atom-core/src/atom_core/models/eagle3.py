"""An EAGLE3 head (Li et al., 2025): one Llama layer that drafts from three layers of another model, its target."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer
from atom_core.errors import cannot_load
from atom_core.layers.attention import Attention
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.draft import EagleDecoder, EagleLayer
from atom_core.layers.embedding import Embedding
from atom_core.layers.language_model import LanguageModel
from atom_core.models.llama import Llama
from atom_core.registry import Architecture
from atom_core.runtime.step import Step

ROW = Architecture("Eagle3", "atom_core.models.eagle3:Eagle3")
"""It is in no registry, since a head serves nothing alone."""
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_NOT_IMPLEMENTED: Mapping[str, Sequence[Any]] = {
    "norm_before_fc": [False],
    "fc_norm": [False],
    "norm_output": [False],
    "use_aux_hidden_state": [True],
    "parallel_drafting": [False],
}


class _Vocabulary(SelfLoading):
    """For each of the head's own tokens, how far on the target has it. Without that table the two are the same."""

    def __init__(self, size: int, target_size: int) -> None:
        super().__init__()
        self.size = size
        self.target_size = target_size
        self._offsets: Tensor | int = 0

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if self.size == self.target_size and path not in claims.stored:
            return None
        claims.take(path, (torch.int64, torch.int32), (self.size,))

        def bind(fetch: Fetch) -> None:
            self._offsets = fetch(path)

        return bind

    def shard(self, materializer: Materializer) -> None:
        self.target_ids = torch.arange(self.size) + self._offsets
        if self.target_ids.min() < 0 or self.target_ids.max() >= self.target_size:
            raise cannot_load(f"the EAGLE3 head's d2t leads outside the target's {self.target_size} tokens")


class Eagle3(Llama):
    """Its config comes from `fitted_config`. Its `vocab_size` is the head's own, smaller one."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"num_hidden_layers": [1]}
    renames: ClassVar[Mapping[str, str]] = {"^model.": "", "^midlayer.": "layers.0.", "^fc.": "model.fc."}

    def __init__(self, whole: Config, context: Context) -> None:
        super().__init__(whole, context)
        self.has_embeddings = whole.flag("has_embeddings")
        self.d2t = _Vocabulary(self.vocab_size, whole.integer("target_vocab_size"))

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)
        bias = config.flag("attention_bias", False)
        attention = Attention(config, context, qkv_bias=bias, in_features=2 * self.hidden_size)
        layer = EagleLayer(
            new_norm, attention, self.mlp(config, context, 0), config.flag("norm_before_residual", False)
        )
        tapped_size = len(config.integers("tapped_layers")) * config.integer("target_hidden_size")
        decoder = EagleDecoder(config, context, self.rope(config, context), layer, new_norm(), tapped_size)
        del decoder.embed_tokens
        if config.flag("has_embeddings"):
            decoder.embed_tokens = Embedding(context, config.integer("target_vocab_size"), self.hidden_size)
        return decoder

    def unused_tensors(self, config: Config) -> list[str]:
        """The inverse of d2t, and what training keeps of the target."""
        return ["t2d", r"verifier_.*"]

    def in_target(self, token_ids: Tensor) -> Tensor:
        """The target's ids of the head's tokens."""
        return self.d2t.target_ids[token_ids]

    def _draft(self, embeddings: Tensor, prior_hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        assert isinstance(self.model, EagleDecoder)
        return self.model.draft(embeddings, prior_hidden, positions, step)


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
