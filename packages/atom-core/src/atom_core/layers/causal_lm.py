"""A language model, as hosts see it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats import read_weight_format
from atom_core.checkpoint.plan import Loadable, replace_parts
from atom_core.errors import NO_HEAD_REMEDY, NO_TOWER, CheckpointError, NoTowerError, UnsupportedError, cannot_load
from atom_core.kernels.replay import Replays
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, Multipliers
from atom_core.layers.delta_net import DeltaNet
from atom_core.layers.draft import DraftHead, StreamDraftHead
from atom_core.layers.embedding import Embedding
from atom_core.layers.linear import Linear
from atom_core.layers.moe import MoE
from atom_core.layers.paged import ContextParallelPlan, PagedCache
from atom_core.layers.vision import Tower
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan, Step

# Stored RoPE tables, and the scales of activations and caches, which ATOM never quantizes.
_UNUSED = (
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    r".*\.([qkv]|kv|prob|(\w+_)?(input|output|activation))_(scale|zero_point)",
)
# A head's copies of the embeddings and the output layer, and heads after the first.
_UNUSED_IN_HEAD = r"model\.mtp\..*|mtp\.\d+\.(embed_tokens|emb|head|shared_head\.head|layers)\..*"

# A decoder saved alone, as AutoModel does it.
_BASE_MODEL_RENAMES = {f"^{part}.": f"model.{part}." for part in ("embed_tokens", "layers", "norm")}
# Keys that change the arithmetic in transformers or in a host's own model, and the values at which they do not.
_NOT_IMPLEMENTED: Mapping[str, Sequence[Any]] = {
    "is_causal": [True],
    "logit_scale": [1.0],
    "llama_4_scaling": [{}],
    "rope_is_neox_style": [True],
    "per_layer_config": [{}],
    "rswa_window": [0],
    "mla_nope": [False],
    "layer_scale": [False],
    "ada_rms_norm_t_cond": [False],
}


class CausalLM(Loadable):
    """A family implements `build_decoder`. One instance runs one step at a time."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The family's values for keys that its config.json may leave out."""
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """Keys that the family does not read, and the only values that agree with what it computes."""
    position_axes: ClassVar[tuple[int, ...]] = ()
    """The shape of one token's position."""
    head_renames: ClassVar[Mapping[str, str]] = {}
    """More `renames`, for the draft head. It is called mtp.{}, where {} is the number of the model's own layers."""

    def __init__(self, whole: Config, context: Context) -> None:
        super().__init__()
        config = whole.language_model.with_defaults(self.defaults)
        whole.require(_NOT_IMPLEMENTED)
        config.require({**_NOT_IMPLEMENTED, **self.fixed})
        self.context, self.kernels = context, context.kernels
        self.weight_format = read_weight_format(whole)
        self._multipliers = self.multipliers(config)
        layers = config.integer("num_hidden_layers")
        heads = range(self.draft_layers(config) if "^model.layers.{}." in self.head_renames else 0)
        self.skipped = [*_UNUSED, *(rf"model\.layers\.{layers + i}\..*" for i in heads)]
        self.hidden_size, self.vocab_size = config.integer("hidden_size"), config.integer("vocab_size")
        self.model = self.build_decoder(config, context)
        self._tied = whole.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False))
        self._build_head(self._tied)
        self.tower = self.build_tower(whole, context) if context.images and context.groups.is_first_stage else None
        if self.tower is None:
            self.skipped.append(r"tower\..*")
        self._build_draft_head(config, layers)
        self.skipped += self.unused_tensors(config)
        own = context.groups.own_layers(layers)
        self.skipped += [rf"model\.layers\.{i}\..*" for i in range(layers) if i not in own]
        self._exchanges_tokens = any(isinstance(module, MoE) and module.exchange for module in self.modules())

        self._caches = {name: module for name, module in self.named_modules() if isinstance(module, PagedCache)}
        for name, cache in self._caches.items():
            cache.name = name
        self._recurrent = [module for module in self.modules() if isinstance(module, DeltaNet)]
        self._replays = Replays(context.kernels)

    def _build_draft_head(self, config: Config, layers: int) -> None:
        context = self.context
        if context.speculation and (context.groups.pp.size > 1 or context.groups.pcp.size > 1):
            raise UnsupportedError("ATOM does not support speculative decoding under PP or PCP. Use TP instead.")
        self.mtp = nn.ModuleDict()
        self._head_renames: Mapping[str, str] = {}
        if context.speculation != "head":
            self.skipped = [*self.skipped, r"(model\.)?mtp\..*"]
            return
        if not self.draft_layers(config):
            raise cannot_load("config.json says that it has no MTP head", NO_HEAD_REMEDY)
        self.mtp[str(layers)] = self.build_draft_head(config, context)
        self.skipped = [*self.skipped, _UNUSED_IN_HEAD]
        self._head_renames = {old.format(layers): new.format(layers) for old, new in self.head_renames.items()}

    def _build_head(self, tied: bool) -> None:
        groups = self.context.groups
        if not groups.is_first_stage:
            self.skipped = [*self.skipped, r"model\.embed_tokens\..*"]
        if not groups.is_last_stage:
            self.skipped = [*self.skipped, r"lm_head\..*", r"model\.norm\..*"]
        elif self.vocab_size < groups.tp.size**2:
            raise UnsupportedError(
                f"ATOM finds a vocabulary of {self.vocab_size} too small for {groups.tp.size} ranks. Use fewer."
            )
        if groups.is_last_stage or tied:
            rows = groups.tp.uneven_share(self.vocab_size) if groups.is_last_stage else range(0)
            self.lm_head = Linear(self.hidden_size, self.vocab_size, rows=rows, least_bits=8)
        if tied:
            # A stage that needs only one of the two declares both, since the weight may be stored under either name.
            if not groups.is_first_stage:
                self.model.embed_tokens = Embedding(self.context, self.vocab_size, self.hidden_size)
                self.model.embed_tokens.rows = self.lm_head.rows
            self.lm_head.weight = self.model.embed_tokens.weight

    def own_name(self, stored_name: str) -> str:
        name = replace_parts(super().own_name(stored_name), _BASE_MODEL_RENAMES)
        return replace_parts(name, self._head_renames)

    def droppable_parts(self) -> Mapping[str, CheckpointError]:
        parts: dict[str, CheckpointError] = {}
        if self.context.groups.is_last_stage and not self._tied:
            parts["lm_head"] = cannot_load(
                "it has no output layer, as when a base, embedding or classification model is saved. "
                "Missing tensors: lm_head.weight",
                "Use a checkpoint that was saved from AutoModelForCausalLM.",
            )
        if self.context.images and self.context.groups.is_first_stage:
            parts["tower"] = NoTowerError(NO_TOWER)
        if self.mtp:
            parts["mtp"] = cannot_load("it stores no MTP head, which transformers drops when it saves", NO_HEAD_REMEDY)
        return parts

    def unused_tensors(self, config: Config) -> list[str]:
        """More patterns for `skipped`."""
        return []

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        raise NotImplementedError

    def build_tower(self, whole: Config, context: Context) -> Tower | None:
        return None

    def build_draft_head(self, config: Config, context: Context) -> DraftHead | StreamDraftHead:
        raise NotImplementedError

    def multipliers(self, config: Config) -> Multipliers:
        return Multipliers()

    def draft_layers(self, config: Config) -> int:
        """How many multi-token-prediction layers the checkpoint may hold after the model's own."""
        return 0

    @property
    def cache_specs(self) -> dict[str, CacheSpec]:
        return {name: cache.spec for name, cache in self._caches.items()}

    @property
    def draft_caches(self) -> list[str]:
        return [name for name in self._caches if name.startswith("mtp.")]

    def bind_cache(self, name: str, *tensors: Tensor) -> None:
        self._caches[name].bind(*tensors)
        self._replays.clear()

    def new_plans(self, names: Sequence[str], page_size: int) -> dict[str, CachePlan]:
        """Plans for caches that share a page table. Layers that are alike get the same one, to be updated once."""
        alike: dict[Hashable, CachePlan] = {}
        plans = {}
        for name in names:
            cache = self._caches[name]
            kind = cache.plan_kind
            plans[name] = alike[kind] = alike.get(kind) or self._new_plan(cache, page_size)
        return plans

    def _new_plan(self, cache: PagedCache, page_size: int) -> CachePlan:
        plan, pcp = cache.new_plan(page_size), self.context.groups.pcp
        return plan if pcp.size == 1 else ContextParallelPlan(pcp, cache.new_plan(page_size), plan)

    def forward(self, step: Step) -> Tensor:
        """Hidden states [tokens, hidden], in a buffer that the next step overwrites.

        Before the last pipeline stage they are the residual stream, which the next takes as `step.embeddings`.
        """
        tokens, groups = step.token_ids.shape[0], self.context.groups
        if step.positions.shape not in ((tokens,), (*self.position_axes, tokens)):
            raise ValueError(f"A step of {tokens} tokens has positions of shape {list(step.positions.shape)}.")
        # The inputs move to fixed buffers, so a replay does not depend on where the host keeps them.
        positions = self.context.buffer("positions", tokens, *self.position_axes, dtype=torch.int64)
        (positions.T if self.position_axes else positions).copy_(step.positions)
        if step.embeddings is None:
            self.context.buffer("token_ids", tokens, dtype=torch.int64).copy_(step.token_ids)
        else:
            self.context.buffer("residual", tokens, self.hidden_size).copy_(
                step.embeddings.view(tokens, self.hidden_size)
            )
        if step.prior is not None:
            self.context.buffer("prior", *step.prior.shape).copy_(step.prior)
        shape = (tokens, step.embeddings is None, step.prior is None, *map(step.plans.__getitem__, self._caches))
        if self._exchanges_tokens:
            self.context.bounds = groups.token_bounds(tokens, step.tokens_across_dp)
        try:
            hidden = self._replays.run(shape, lambda: self._run(positions, step))
        finally:
            self.context.bounds = None
        if not groups.is_last_stage:
            self._spoil_if_files_changed(hidden)
        return hidden

    def _run(self, positions: Tensor, step: Step) -> Tensor:
        context, tokens = self.context, len(positions)
        residual = context.buffer("residual", tokens, self.hidden_size)
        if step.embeddings is None:
            self.model.embed_tokens(residual, context.buffer("token_ids", tokens, dtype=torch.int64))
        if self._multipliers.embeddings != 1 and context.groups.is_first_stage:
            context.kernels.call(lambda: residual.mul_(self._multipliers.embeddings))
        if step.prior is None:
            hidden: Tensor = self.model(residual, positions, step)
            return hidden
        (head,) = self.mtp.values()
        assert isinstance(head, DraftHead | StreamDraftHead)
        return head.draft(residual, context.buffer("prior", *step.prior.shape), positions, step)

    def carried(self, hidden: Tensor) -> Tensor:
        """What the draft head takes from the pass that has just returned `hidden`, be it the model's or its own."""
        return self.model.carried(hidden)

    def settle(self, plans: Mapping[str, CachePlan], rejected: Tensor) -> None:
        """After a step that verified drafts: move recurrent state past all but each request's `rejected` last tokens.

        Paged caches need nothing, since the next step writes over the rows of rejected tokens before it reads them.
        """
        tables: dict[CachePlan, list[Tensor]] = {}
        for layer in self._recurrent:
            if (plan := plans[layer.cache.name]) not in tables:
                assert isinstance(plan, StatePlan)
                tables[plan] = plan.settling(rejected)
            for runs in tables[plan]:
                layer.settle(runs)

    def embed(self, token_ids: Tensor) -> Tensor:
        """For a host that puts images' embeddings among those of the text."""
        out = torch.empty(len(token_ids), self.hidden_size, dtype=self.context.dtype, device=self.context.device)
        self.model.embed_tokens(out, token_ids)
        return out

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], always in float32: rounding them to 16 bits would make ties among the top tokens."""
        tp = self.context.groups.tp
        out = torch.empty(len(hidden), -(-self.vocab_size // tp.size), dtype=torch.float32, device=hidden.device)
        self.context.kernels.linear(out[:, : self.lm_head.outputs], hidden, [self.lm_head.matrix])
        self._spoil_if_files_changed(out)
        if tp.size > 1:
            parts = out.new_empty(tp.size, *out.shape)
            tp.all_gather(parts.flatten(0, 1), out)
            out = parts.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()
        return out if self._multipliers.logits == 1 else out.mul_(self._multipliers.logits)

    def explain_non_finite(self) -> str:
        """The cause and the remedy, for the error of a request whose logits are not finite."""
        if damage := self.files.damage():
            return damage
        if self.context.dtype == torch.float16:
            return (
                "ATOM computed logits that are not finite, most likely because an activation overflowed float16. "
                "Run the model with the dtype bfloat16 or float32."
            )
        return (
            "ATOM computed logits that are not finite, most likely because a weight is NaN or infinite. "
            "Run `atom verify` to find the layer, and download or export the checkpoint again."
        )

    def _spoil_if_files_changed(self, result: Tensor) -> None:
        """NaN reaches every other rank along with the result, where an exception would leave them waiting."""
        if self.files.damage():
            result.fill_(torch.nan)
