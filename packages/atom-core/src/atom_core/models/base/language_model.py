"""A language model, as hosts see it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.errors import UnsupportedError
from atom_core.kernels.features import Feature
from atom_core.kernels.replay import Replays
from atom_core.layers.attention.rope import Rope, length_rule_of
from atom_core.layers.audio import AudioDecoder
from atom_core.layers.buffers import Buffer
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.draft import DraftHead
from atom_core.layers.embedding import Allocate
from atom_core.layers.encoder import Encoder
from atom_core.layers.lora import using_loras
from atom_core.layers.moe.layer import MoE
from atom_core.models.base.caches import ModelCaches
from atom_core.models.base.family import Family
from atom_core.runtime.audio import TranscriptRules
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.long_context import LengthRule
from atom_core.runtime.lora import LoraRun
from atom_core.runtime.step import CachePlan, Step


class LanguageModel(Family):
    """Runs the modules that its family has built, one step at a time. docs/architecture.md has the order of calls."""

    def __init__(self, whole: Config, context: Context) -> None:
        super().__init__(whole, context)
        self.config_values = whole.values
        """What it was built from, with any overrides."""
        self._caches = ModelCaches(self, context.groups.pcp)
        self.replays = Replays(None if self.on_transformers else context.kernels.recorder)
        self._exchanges_tokens = any(isinstance(module, MoE) and module.exchange for module in self.modules())
        limited = (module for module in self.modules() if isinstance(module, Rope | Encoder | AudioDecoder))
        self.max_length = min((module.max_length for module in limited if module.max_length), default=None)
        """The longest sequence that its positions serve, if they end. A RoPE's depends on `context_length`."""
        self.length_rule = length_rule_of(self)
        """None unless the RoPE's frequencies differ between requests, which gives the host more to do."""
        self.is_causal = bool(self._caches.by_name)
        """If not, it has no caches, and a step must hold whole requests."""
        self._check_direction(whole)
        self.transcript_rules: TranscriptRules | None = None
        """Whoever loads the weights sets them, from `transcript_rules_in`."""

    @property
    def cache_specs(self) -> dict[str, CacheSpec]:
        """What the host must allocate, by cache name."""
        return {name: cache.spec for name, cache in self._caches.by_name.items() if not name.startswith("mtp.")}

    @property
    def draft_cache_specs(self) -> dict[str, CacheSpec]:
        """Those of the MTP head, which the draft loop allocates."""
        return {name: cache.spec for name, cache in self._caches.by_name.items() if name.startswith("mtp.")}

    def narrow_window(self, name: str, window: int | None) -> CacheSpec:
        """Before one of a draft's caches is bound. Returns its new spec."""
        cache = self._caches.by_name[name]
        cache.spec = replace(cache.spec, window=window)
        return cache.spec

    def tap_layers(self, layers: Sequence[int]) -> None:
        """From now on `hidden_for_draft` gives the inputs of these layers, as [tokens, layers, hidden_size]."""
        if not (isinstance(self.model, Decoder) and self.model.can_tap):
            raise UnsupportedError("ATOM does not support an EAGLE3 head on this model. Speculate in another way.")
        self.model.tapped_layers = layers
        self.replays.clear()

    def bind_cache(self, name: str, *tensors: Tensor) -> None:
        """Takes the host's memory for one cache: a tensor for each width of its spec."""
        self._caches.by_name[name].bind(*tensors)
        self.replays.clear()

    def unbind_cache(self, name: str) -> None:
        """Lets go of that memory."""
        self._caches.by_name[name].tensors = ()
        self.replays.clear()

    @property
    def bound_caches(self) -> dict[str, Sequence[Tensor]]:
        """What each cache was last bound to, for those that have memory."""
        return {name: cache.tensors for name, cache in self._caches.by_name.items() if cache.tensors}

    @property
    def has_caches_bound(self) -> bool:
        return bool(self.bound_caches)

    def new_plans(self, names: Sequence[str], page_size: int) -> dict[str, CachePlan]:
        """Plans for caches that share a page table. Layers that are alike get the same one, to be updated once."""
        return self._caches.new_plans(names, page_size)

    def listen(self, features: Tensor | None, plans: Mapping[str, CachePlan], pages: Tensor) -> None:
        """Before a request's first token: encodes its audio into its `pages` of the cross caches that have `plans`."""
        assert self.audio_encoder
        with self.holding_threads():
            encoding = self.audio_encoder(features)
            self._caches.fill_cross(plans, pages, encoding, self.audio_encoder.context.buffers.qkv)

    def forward(self, step: Step) -> Tensor:
        """Hidden states [tokens, hidden_size], in a buffer that the next step overwrites.

        Before the last pipeline stage they are the residual, which the next takes as `step.embeddings`.
        """
        if step.wanted is not None and not self._narrows(step, len(step.wanted)):
            step = replace(step, wanted=None)
        with self.loaded(step) as shape:
            hidden = self.replays.run(shape, lambda: self.compute(step))
        if step.wanted is not None:
            in_place = self.context.buffers.residual(len(step.token_ids), self.hidden_size)
            hidden = in_place.index_copy_(0, self.context.buffers.wanted(len(step.wanted)), hidden)
        if self.classifier and not self.is_causal:
            self.classifier.pass_over_padding(hidden, step)
        if not self.context.groups.is_last_stage or self.context.task != "generate":
            self._spoil_if_files_changed(hidden)
        return hidden

    @contextmanager
    def loaded(self, step: Step) -> Iterator[Hashable]:
        """Puts a step's inputs in the buffers, for `compute`. Gives its shape: steps of one shape run the same ops."""
        num_tokens = step.token_ids.shape[0]
        self._copy_inputs(step)
        plans = [step.plans.get(name) for name in self._caches.by_name]
        num_sequences = 0 if self.is_causal else self._copy_sequences(step)
        num_wanted = None if step.wanted is None else len(step.wanted)
        given = (step.embeddings is None, step.deepstack is None, step.prior_hidden is None or step.prior_hidden.shape)
        launch_shapes = [plan.launch_shape() for plan in dict.fromkeys(plans) if plan]
        if self._exchanges_tokens:
            self.context.bounds = self.context.groups.token_bounds(num_tokens, step.tokens_across_dp)
        try:
            with using_loras(self.context, step.loras, num_tokens) as loras, self.holding_threads():
                yield (num_tokens, num_wanted, num_sequences, given, loras, *plans, *launch_shapes)
        finally:
            self.context.bounds = None

    def compute(self, step: Step) -> Tensor:
        """What is recorded and replayed. It takes only shapes and plans from `step`, and values from the buffers."""
        num_tokens = step.token_ids.shape[0]
        buffers = self.context.buffers
        positions = buffers.positions(num_tokens, *self.position_axes)
        residual = buffers.residual(num_tokens, self.hidden_size)
        if step.embeddings is None:
            self._look_up(residual, buffers.token_ids(num_tokens))
        if self._multipliers.embeddings != 1 and self.context.groups.is_first_stage:
            self.kernels.scale(residual, residual, self._multipliers.embeddings)
        if step.prior_hidden is None:
            hidden: Tensor = self.model(residual, positions, step)
            return hidden
        return self._draft(residual, buffers.prior_hidden(*step.prior_hidden.shape), positions, step)

    def hidden_for_draft(self, hidden: Tensor) -> Tensor:
        """What the draft head takes from the pass that has just returned `hidden`, be it the model's or its own."""
        assert isinstance(self.model, Decoder)
        return self.model.hidden_for_draft(hidden)

    def using_loras(self, runs: Sequence[LoraRun]) -> AbstractContextManager[object]:
        """Around `embed`, `logits` or the `classifier`, whose rows these must count. Outside it they are the base's."""
        return using_loras(self.context, runs, self.context.max_tokens)

    def release_loras(self) -> None:
        """After a host has dropped a LoRA, whose weights the recorded steps would keep alive."""
        self.replays.clear()

    def commit_accepted(self, plans: Mapping[str, CachePlan], num_rejected: Tensor) -> None:
        """After a step that verified drafts: moves recurrent state past all but each request's last `num_rejected`.

        Paged caches need nothing, since the next step writes over the rows of rejected tokens before it reads them.
        """
        self._caches.commit_accepted(plans, num_rejected)

    def embed(self, token_ids: Tensor) -> Tensor:
        """For a host that puts images' embeddings among those of the text."""
        out = torch.empty(len(token_ids), self.hidden_size, dtype=self.context.dtype, device=self.context.device)
        self._look_up(out, token_ids)
        return out

    def split_embeddings(self, from_vision_encoder: Tensor) -> tuple[Tensor, Tensor | None]:
        """Rows of the vision encoder's output, as rows of `Step.embeddings` and of any `Step.deepstack`."""
        by_layer = from_vision_encoder.unflatten(1, (-1, self.hidden_size))
        return by_layer[:, 0], by_layer[:, 1:] if by_layer.shape[1] > 1 else None

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocab_size], always in float32: rounding them to 16 bits would make ties among the top tokens."""
        allocate = partial(torch.empty, dtype=torch.float32, device=hidden.device)
        local_logits = self.lm_head.local_logits(hidden, allocate)
        self._spoil_if_files_changed(local_logits)
        return self._whole_logits(local_logits, allocate).contiguous()

    def logits_in(self, buffer: Buffer, hidden: Tensor) -> Tensor:
        """As `logits`, by ops alone, for a replay. Its caller must look for damaged `files`."""
        return self._whole_logits(self.lm_head.local_logits(hidden, buffer), buffer)

    def explain_non_finite(self) -> str:
        """The cause and the remedy, for the error of a request whose logits are not finite."""
        if damage := self.files.damage():
            return damage
        results = "logits" if self.context.task == "generate" else "results"
        opening = f"ATOM computed {results} that are not finite, most likely because"
        if self.context.dtype == torch.float16:
            return f"{opening} an activation overflowed float16. Run the model with the dtype bfloat16 or float32."
        return (
            f"{opening} a weight is NaN or infinite. "
            "Run `atom verify` to find the layer, and download or export the checkpoint again."
        )

    def _narrows(self, step: Step, num_wanted: int) -> bool:
        """Whether to run the last layer only for the wanted tokens. Images count on having all."""
        if 2 * num_wanted >= len(step.token_ids) or Feature.NARROWED_PLANS not in self.kernels.features:
            return False
        has_images = step.deepstack is not None or (self.images_see_ahead and step.embeddings is not None)
        needs_all = self._exchanges_tokens or has_images
        return not needs_all and isinstance(self.model, Decoder) and self.model.can_narrow

    def _check_direction(self, whole: Config) -> None:
        for config in (whole, whole.language_model):
            if self.is_causal and not config.flag("is_causal", True):
                raise config.invalid("is_causal", "ATOM has only causal attention for this architecture")
        if self.is_causal:
            return
        self.context.require(Feature.BIDIRECTIONAL_ATTENTION, "attention in both directions")
        groups = self.context.groups
        if groups.pp.size * groups.pcp.size > 1:
            raise UnsupportedError("ATOM does not attend in both directions under PP or PCP. Use TP instead.")

    def _whole_logits(self, local_logits: Tensor, allocate: Allocate) -> Tensor:
        if self._logit_cap or self._multipliers.logits != 1:
            self.kernels.scale_logits(local_logits, self._logit_cap or 0.0, self._multipliers.logits)
        return self.lm_head.gather(local_logits, allocate)

    def _look_up(self, out: Tensor, token_ids: Tensor) -> None:
        self.model.embed_tokens(out, token_ids)
        if self._multipliers.table != 1:
            self.kernels.scale(out, out, self._multipliers.table)

    def _copy_inputs(self, step: Step) -> None:
        """Into fixed buffers, so that a replay does not depend on where the host keeps them."""
        num_tokens = step.token_ids.shape[0]
        buffers = self.context.buffers
        if step.positions.shape not in ((num_tokens,), (*self.position_axes, num_tokens)):
            raise ValueError(f"A step of {num_tokens} tokens has positions of shape {list(step.positions.shape)}.")
        positions = buffers.positions(num_tokens, *self.position_axes)
        (positions.T if self.position_axes else positions).copy_(step.positions)
        if self.length_rule:
            self._copy_rope_lengths(step, self.length_rule)
        buffers.token_ids(num_tokens).copy_(step.token_ids)  # even beside embeddings, since a router may go by them
        if step.prior_hidden is not None:  # before the embeddings, since it may be the last pass's residual
            buffers.prior_hidden(*step.prior_hidden.shape).copy_(step.prior_hidden)
        if step.embeddings is not None:
            buffers.residual(num_tokens, self.hidden_size).copy_(step.embeddings.view(num_tokens, self.hidden_size))
        if step.wanted is not None:
            buffers.wanted(len(step.wanted)).numpy()[:] = step.wanted
        if step.deepstack is not None:
            buffers.deepstack(*step.deepstack.shape).copy_(step.deepstack)

    def _copy_rope_lengths(self, step: Step, rule: LengthRule) -> None:
        """For each token, the length of the sequence whose frequencies it takes."""
        lengths = self.context.buffers.rope_lengths(len(step.token_ids))
        lengths.copy_(torch.atleast_2d(step.positions)[0] + 1)
        # Lengths that have the same frequencies become equal, so that the RoPE has fewer runs.
        lengths.clamp_(rule.original, rule.original + 1 if rule.recomputes else None)
        start = 0
        for rope_length, num_tokens in step.rope_runs:
            if rope_length > rule.original:
                lengths[start : start + num_tokens].clamp_(min=rope_length)
            start += num_tokens

    def _copy_sequences(self, step: Step) -> int:
        """Also returns how many there are."""
        if step.sequence_ends is None:
            raise ValueError("A model that is not causal needs each step's sequence_ends.")
        buffers = self.context.buffers
        buffers.sequence_ends(len(step.sequence_ends)).copy_(step.sequence_ends)
        token_types = buffers.token_types(len(step.token_ids))
        if step.token_types is None:
            token_types.zero_()
        else:
            token_types.copy_(step.token_types)
        return len(step.sequence_ends)

    def _draft(self, embeddings: Tensor, prior_hidden: Tensor, positions: Tensor, step: Step) -> Tensor:
        (head,) = self.mtp.values()
        assert isinstance(head, DraftHead)
        return head.draft(embeddings, prior_hidden, positions, step)

    def _spoil_if_files_changed(self, result: Tensor) -> None:
        """NaN reaches every other rank along with the result, where an exception would leave them waiting."""
        if self.files.damage():
            result.fill_(torch.nan)
