"""A language model, as hosts see it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import Loadable
from atom_core.kernels.replay import Replays
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.linear import Linear
from atom_core.layers.paged import PagedAttention
from atom_core.runtime.cache import KVCacheSpec
from atom_core.runtime.step import CachePlan, Step


class CausalLM(Loadable):
    """A family implements `build_decoder`. One instance runs one step at a time."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The family's values for keys that its config.json may leave out."""
    skipped: ClassVar[Sequence[str]] = (r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)", r".*\.(k|v|kv)_scale")

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__()
        config = config.with_defaults(self.defaults)
        self.context = context
        self.hidden_size, self.vocab_size = config.integer("hidden_size"), config.integer("vocab_size")
        self.model = self.build_decoder(config, context)
        self.lm_head = Linear(self.hidden_size, self.vocab_size)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = self.model.embed_tokens.weight

        self._caches = {name: module for name, module in self.named_modules() if isinstance(module, PagedAttention)}
        for name, cache in self._caches.items():
            cache.name = name
        self._replays = Replays(context.kernels)

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        raise NotImplementedError

    @property
    def cache_specs(self) -> dict[str, KVCacheSpec]:
        return {name: cache.spec for name, cache in self._caches.items()}

    def bind_cache(self, name: str, keys: Tensor, values: Tensor) -> None:
        self._caches[name].bind(keys, values)
        self._replays.clear()

    def new_plans(self, names: Sequence[str], page_size: int) -> dict[str, CachePlan]:
        """Plans for caches that share a page table. Layers that are alike get the same one, to be updated once."""
        alike: dict[tuple[KVCacheSpec, int], CachePlan] = {}
        plans = {}
        for name in names:
            cache = self._caches[name]
            kind = (cache.spec, cache.query_heads)
            plans[name] = alike[kind] = alike.get(kind) or cache.new_plan(page_size)
        return plans

    def forward(self, step: Step) -> Tensor:
        """Hidden states [tokens, hidden], in a buffer that the next step overwrites."""
        tokens = len(step.token_ids)
        if step.positions.shape != (tokens,):
            raise ValueError(f"A step of {tokens} tokens has positions of shape {list(step.positions.shape)}.")
        # The inputs move to fixed buffers, so a replay does not depend on where the host keeps them.
        residual = self.context.buffer("residual", tokens, self.hidden_size)
        positions = self.context.buffer("positions", tokens, dtype=torch.int64).copy_(step.positions)
        if step.embeddings is None:
            self.model.embed_tokens(residual, step.token_ids)
        else:
            residual.copy_(step.embeddings.view_as(residual))
        shape = (tokens, *(step.plans[name] for name in self._caches))
        return self._replays.run(shape, lambda: self.model(residual, positions, step))

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], always in float32: rounding them to 16 bits would make ties among the top tokens."""
        out = torch.empty(len(hidden), self.vocab_size, dtype=torch.float32, device=hidden.device)
        self.context.kernels.linear(out, hidden, [self.lm_head.matrix])
        return out
