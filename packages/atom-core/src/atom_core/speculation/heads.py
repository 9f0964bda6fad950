"""Drafts with an MTP or an EAGLE3 head. All is done on the model's device, and nothing is read back from it."""

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING

from torch import Tensor

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.step import PagedBatch, Step
from atom_core.speculation.caches import DraftCaches
from atom_core.speculation.drafter import Draft, Drafter
from atom_core.speculation.records import Requests, Verified

if TYPE_CHECKING:
    from atom_core.models.eagle3.model import Eagle3


class HeadDrafter(Drafter):
    """A head reads a position's hidden state with the token after it. An MTP head is a part of the `target` itself."""

    caches: DraftCaches

    def __init__(self, target: LanguageModel, head: LanguageModel, max_rows: int) -> None:
        self._target = target
        self._head = head
        self._max_rows = max_rows
        self.caches = DraftCaches(target, head, target.draft_cache_specs if head is target else head.cache_specs)
        # By row: the head's hidden state at a request's last token, what its next pass takes, and the position.
        self._last: list[Tensor] = []

    def follow(self, verified: Verified) -> None:
        """The head reads the whole step, one token on, so that its cache keeps up with the model's."""
        step = verified.step
        batch = verified.batch
        query_ends = batch.query_starts[1 : len(verified.rows) + 1]
        last_tokens = (query_ends - 1 - verified.num_rejected).long()
        next_ids = step.token_ids.roll(-1).long().index_copy_(0, last_tokens, verified.next_tokens.long())
        self.caches.plan(PagedBatch(batch.query_starts, batch.context_lens, batch.page_table, batch.slots))
        prior = self._target.hidden_for_draft(verified.hidden)
        hidden = self._run(next_ids.clamp_(0, self._target.vocab_size - 1), step.positions, prior, step)

        positions = step.positions.long().expand(*self._target.position_axes, -1)
        by_token = (hidden, self._head.hidden_for_draft(hidden), positions.movedim(-1, 0))
        self._last = self._last or [part.new_zeros(self._max_rows, *part.shape[1:]) for part in by_token]
        for kept, part in zip(self._last, by_token, strict=True):
            kept[verified.rows] = part[last_tokens]

    def start(self, requests: Requests) -> Iterator[Draft]:
        hidden, prior, positions = (kept[requests.rows] for kept in self._last)
        for depth in count():
            draft = self._likeliest(hidden)
            yield draft
            self.caches.plan_one_token_each(requests, requests.lengths + depth)
            hidden = self._run(draft.tokens, (positions + depth + 1).movedim(0, -1), prior)
            prior = self._head.hidden_for_draft(hidden)

    def _likeliest(self, hidden: Tensor) -> Draft:
        return Draft.likeliest(self._head, hidden)

    def _embeddings(self, token_ids: Tensor) -> Tensor | None:
        """None leaves them to the head."""
        return None

    def _run(self, token_ids: Tensor, positions: Tensor, prior: Tensor, beside: Step | None = None) -> Tensor:
        across_dp = beside.tokens_across_dp if beside else None
        step = Step(token_ids, positions, self.caches.plans, self._embeddings(token_ids), across_dp, prior)
        hidden: Tensor = self._head(step)
        return hidden


class Eagle3Drafter(HeadDrafter):
    """Its head has a vocabulary of its own, one axis of positions, and perhaps no embeddings."""

    _head: "Eagle3"

    def _likeliest(self, hidden: Tensor) -> Draft:
        draft = super()._likeliest(hidden)
        return draft._replace(tokens=self._head.in_target(draft.tokens))

    def _embeddings(self, token_ids: Tensor) -> Tensor | None:
        return None if self._head.has_embeddings else self._target.embed(token_ids)

    def _run(self, token_ids: Tensor, positions: Tensor, prior: Tensor, beside: Step | None = None) -> Tensor:
        return super()._run(token_ids, positions if positions.ndim == 1 else positions[0], prior, beside)
