"""The draft loop, for every host, method and device."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.budget import logit_rows
from atom_core.settings import Settings
from atom_core.speculation.drafter import Draft, Drafter
from atom_core.speculation.policy import Policy, Rests
from atom_core.speculation.records import NO_TOKEN, Options, Requests, Verified


class Speculator:
    """A host calls `allocate` once. Then it calls `begin_step` before each step, `commit` after it, and `propose`."""

    def __init__(self, model: LanguageModel, drafter: Drafter, options: Options, draft_weight_bytes: int = 0) -> None:
        context = model.context
        self.max_drafts = options.max_drafts
        self.in_bursts = options.in_bursts
        self.draft_weight_bytes = draft_weight_bytes
        """Those that are mapped from the files of a head or a draft model."""
        self._model = model
        self._drafter = drafter
        self._tp = context.groups.tp
        # Timing a GPU would mean waiting for it. And an MTP head's experts need every DP rank in every pass.
        self._in_lockstep = bool(model.mtp) and context.groups.dp.size > 1
        is_fixed = Settings.from_environment().fixed_drafts or context.device.type != "cpu" or self._in_lockstep
        self._policy = None if is_fixed else Policy()
        self._rests = Rests()
        self._step_start: float | None = None

    @property
    def followed(self) -> str:
        """The name of the model's cache whose pages the drafter uses."""
        if self._drafter.caches:
            return self._drafter.caches.followed
        specs = self._model.cache_specs
        return min(specs, key=lambda name: specs[name].kind == "state")  # a state only if there is nothing else

    @property
    def cache_overhead(self) -> float:
        """The drafter's caches take at most this many bytes for each of the host's."""
        return self._drafter.caches.overhead if self._drafter.caches else 0.0

    def allocate(self, num_pages: int, page_size: int) -> None:
        """Given those of the cache `followed`."""
        if self._drafter.caches:
            self._drafter.caches.allocate(num_pages, page_size)

    def rests(self, num_requests: int) -> bool:
        """Ask once for each step of decodes. If it does, call `pass_over` in place of `begin_step` and `commit`.

        Only a head that drafts `in_bursts` ever rests.
        """
        if not (self._policy and self._rests.takes_step(num_requests)):
            return False
        self._policy.rested()
        return True

    def pass_over(self, pages: Sequence[int] | NDArray[Any], positions: range) -> None:
        """The model has computed these positions of a request, which has those pages of the cache `followed`."""
        if self._drafter.caches:
            self._drafter.caches.clear(pages, positions)

    def begin_step(self) -> None:
        self._step_start = time.perf_counter()

    def commit(self, verified: Verified) -> None:
        """Moves recurrent state past the accepted tokens, and lets the drafter follow."""
        self._model.commit_accepted(verified.step.plans, verified.num_rejected)
        self._drafter.follow(verified)
        if self._policy and self._step_start is not None:
            (seconds,) = self._agreed([time.perf_counter() - self._step_start])
            self._policy.steps.add(len(verified.hidden), seconds)
            self._policy.judge(verified.rows.tolist(), _new_tokens(verified))
        self._step_start = None

    def propose(self, requests: Requests, other_tokens: int = 0) -> Tensor:
        """[requests, max_drafts], each row padded with NO_TOKEN. `other_tokens` will share their step."""
        num_requests = len(requests.rows)
        drafts = torch.full((num_requests, self.max_drafts), NO_TOKEN, device=self._model.context.device)
        if not (num_requests or self._in_lockstep):
            return drafts
        max_depth = self._max_depth(num_requests, other_tokens)
        if not (max_depth or self._in_lockstep):
            return drafts
        if self._policy is None:
            num_passes = self.max_drafts if self._in_lockstep else max_depth
            for depth, draft in enumerate(islice(self._drafter.start(requests), num_passes)):
                if depth < max_depth:
                    drafts[:, depth] = draft.tokens
            if drafts.is_cpu:  # where ranks may differ in threads, and so in how they round
                self._tp.broadcast(drafts)
        elif self._policy.steps:
            paying = self._paying_drafts(self._policy, requests, num_requests + other_tokens, max_depth)
            drafts[:, : paying.shape[1]] = torch.from_numpy(paying)
        return self._within_rope_length(drafts, requests.lengths)

    def _max_depth(self, num_requests: int, other_tokens: int) -> int:
        """Keeps the logits of the step that verifies within one piece. A GPU host has set their memory aside."""
        if self._model.context.device.type != "cpu":
            return self.max_drafts
        most_drafts = max(0, logit_rows(self._model.vocab_size) - num_requests - other_tokens)
        return min(self.max_drafts, most_drafts // max(num_requests, 1))

    def _within_rope_length(self, drafts: Tensor, lengths: Tensor) -> Tensor:
        """Drops the drafts that only a request which has been computed again could verify."""
        rule = self._model.length_rule
        if not (rule and rule.recomputes):
            return drafts
        newest = lengths[:, None]
        positions = newest + torch.arange(1, self.max_drafts + 1)
        return drafts.masked_fill_((newest <= rule.original) & (positions >= rule.original), NO_TOKEN)

    def _paying_drafts(self, policy: Policy, requests: Requests, num_tokens: int, max_depth: int) -> NDArray[Any]:
        """[requests, depth]. The depth may be 0."""
        is_free = self._drafter.caches is None
        tokens = confidences = survivals = np.zeros((len(requests.rows), 0), int)
        if not (is_free or policy.wants_another(survivals, num_tokens, 0)):
            policy.went_without_drafts()
            if self._rests.has_probed:
                self._rests.begin(len(requests.rows))
            elif self.in_bursts or policy.may_probe(num_tokens):
                self._probe(policy, requests.first(1))
                self._rests.has_probed = self.in_bursts
            return tokens

        self._rests.drafted()
        seconds_spent = 0.0
        for new_tokens, new_confidences, seconds in islice(self._timed(self._drafter.start(requests)), max_depth):
            policy.draft_passes.add(len(new_tokens), seconds)
            seconds_spent += seconds
            tokens = np.column_stack([tokens, new_tokens])
            confidences = np.column_stack([confidences, new_confidences])
            survivals = (policy.acceptance.of(confidences) * (tokens != NO_TOKEN)).cumprod(1)
            if not (is_free or policy.wants_another(survivals, num_tokens, seconds_spent)):
                break
        policy.expect(requests.rows.tolist(), tokens, confidences)
        return np.where(policy.worth_verifying(survivals, num_tokens, seconds_spent), tokens, NO_TOKEN)

    def _probe(self, policy: Policy, requests: Requests) -> None:
        """Makes one draft, only to see whether it would have been accepted."""
        start = time.perf_counter()
        tokens, confidences, _ = next(self._timed(self._drafter.start(requests)))
        policy.expect(requests.rows.tolist(), tokens[:, None], confidences[:, None])
        policy.probed(*self._agreed([time.perf_counter() - start]))

    def _timed(self, drafts: Iterator[Draft]) -> Iterator[tuple[NDArray[Any], NDArray[Any], float]]:
        """Each draft's tokens and confidences, and the seconds that it took."""
        start = time.perf_counter()
        for draft in drafts:
            *both, seconds = self._agreed(
                [*draft.tokens.tolist(), *draft.confidences.tolist(), time.perf_counter() - start]
            )
            tokens, confidences = np.reshape(both, (2, -1))
            yield tokens.astype(int), confidences, seconds
            start = time.perf_counter()

    def _agreed(self, numbers: list[float]) -> list[float]:
        """The first TP rank's, since all ranks must decide alike."""
        if self._tp.size == 1:
            return numbers
        shared = torch.tensor(numbers, dtype=torch.float64)
        self._tp.broadcast(shared)
        return shared.tolist()


def _new_tokens(verified: Verified) -> list[list[int]]:
    """Of each request: its accepted drafts, and the token after them."""
    token_ids = verified.step.token_ids.tolist()
    spans = pairwise(verified.batch.query_starts[: len(verified.rows) + 1].tolist())
    requests = zip(spans, verified.num_rejected.tolist(), verified.next_tokens.tolist(), strict=True)
    return [[*token_ids[start + 1 : end - num_rejected], newest] for (start, end), num_rejected, newest in requests]
