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
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.embedding import Embedding
from atom_core.models.eagle3.stack import EagleAttention, EagleDecoder, EagleLayer
from atom_core.models.llama import Llama
from atom_core.runtime.step import Step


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
    """Its config comes from `speculation/eagle3.py`. Its `vocab_size` is the head's own, smaller one."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"num_hidden_layers": [1]}
    renames: ClassVar[Mapping[str, str]] = {"^model.": "", "^midlayer.": "layers.0.", "^fc.": "model.fc."}

    def __init__(self, whole: Config, context: Context) -> None:
        super().__init__(whole, context)
        self.has_embeddings = whole.flag("has_embeddings")
        self.d2t = _Vocabulary(self.vocab_size, whole.integer("target_vocab_size"))

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)
        bias = config.flag("attention_bias", False)
        attention = EagleAttention(config, context, qkv_bias=bias)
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
