"""The drafts of a burst, which need no flag and no second model, and of which the host knows nothing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from atom_core.decoding.request import Request, Work
from atom_core.runtime.grammar import Walk
from atom_core.runtime.state import MAX_VERIFIED_TOKENS
from atom_core.speculation.choices import CONTEXT_TOKENS, Choices, Likeliest
from atom_core.speculation.copies import Copy, Cursor
from atom_core.speculation.estimates import Timings
from atom_core.speculation.guesses import Evidence, Odds, add_copies, add_head, constrain, from_choices

_STEP_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""The tokens of a step with drafts. There are few, since each needs a recording."""
_LEAST_GAIN = 1.02
# The guesses that look best are those whose chances are most often overrated.
_TRUST = 0.9
_LEAST_CHANCE = 0.04
_CONTEXT_UNIT = 512
_REPEATS_PER_TIMING = 8
# Drafts that promise little give way to a plain step this often, or a stale timing of that could hide their cost.
_STEPS_UNTIL_PLAIN = 16
_SURE_GAIN = 1.2
# Guessing gets a share of all the time, and of the time that drafts save. It may save some up.
_GUESSING_SHARE = 0.003
_SHARE_OF_SAVINGS = 0.5
_MOST_SECONDS_SAVED_UP = 0.005
_SECONDS_PER_REQUEST = 90e-6
_SECONDS_PER_PLACE = 25e-6


class _Place(NamedTuple):
    """The candidates for one token."""

    copies: list[Copy]
    evidence: Evidence
    chances: dict[int, float]


@dataclass
class _Chain:
    """One request's guesses."""

    places: list[_Place] = field(default_factory=list)
    """One for each of `tokens`, and one after them."""
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    """For each of `tokens`, that it and all before it are right."""


class _Costs:
    """The seconds of a step of some requests, by its tokens."""

    def __init__(self, num_requests: int, most_tokens: int) -> None:
        self.seconds: dict[int, float] = {}
        """Empty until a step has been timed."""
        self.least_chance = _LEAST_CHANCE
        """No draft that is less likely pays for its row."""
        self._steps_since_plain = 0
        self._sizes = [num_requests, *(size for size in _STEP_SIZES if num_requests < size <= most_tokens)]
        self._timings = Timings()
        self._last_size = 0
        self._repeats = 0

    def add(self, size: int, seconds: float) -> None:
        num_requests = self._sizes[0]
        self._steps_since_plain = 0 if size == num_requests else self._steps_since_plain + 1
        self._repeats = self._repeats + 1 if size == self._last_size else 0
        self._last_size = size
        if self._repeats > _REPEATS_PER_TIMING and self._repeats % _REPEATS_PER_TIMING:
            return
        self._timings.add(size, seconds)
        if not self._timings:
            return
        self.seconds = dict(zip(self._sizes, self._timings.predict(self._sizes).tolist(), strict=True))
        plain = self.seconds[num_requests]
        row_seconds = [(self.seconds[size] - plain) / (size - num_requests) for size in self._sizes[1:]]
        self.least_chance = max(_LEAST_CHANCE, min(row_seconds, default=plain) * num_requests / plain)

    def most_drafts(self, most_seconds: float) -> int:
        """Drafts keep a stream waiting no longer than a burst would, or than about one token."""
        if not self.seconds:
            return 0
        num_requests = self._sizes[0]
        longest = max(most_seconds, 1.5 * self.seconds[num_requests])
        return max(size for size, seconds in self.seconds.items() if seconds <= longest) - num_requests

    def best_count(self, chances: Sequence[float]) -> int:
        """How many drafts to verify, of those with these falling chances."""
        if not chances:
            return 0
        num_requests = self._sizes[0]
        plain = self.seconds[num_requests]
        least_gain = _LEAST_GAIN if self._steps_since_plain < _STEPS_UNTIL_PLAIN else _SURE_GAIN
        rates = {0: least_gain * num_requests / plain}
        for size, seconds in self.seconds.items():
            count = size - num_requests
            if 0 < count <= len(chances):
                rates[count] = (num_requests + _TRUST * sum(chances[:count])) / seconds
        return max(rates, key=rates.__getitem__)


class DefaultDrafts:
    """Verifies only the guesses that it expects to pay. Ranks that give it the same times decide alike."""

    def __init__(self, vocab_size: int, most_tokens: int, is_fixed: bool) -> None:
        """A step has at most `most_tokens`. If it `is_fixed`, it verifies every guess that fits."""
        self._vocab_size = vocab_size
        self._most_tokens = min(most_tokens, _STEP_SIZES[-1])
        self._is_fixed = is_fixed
        self._choices = Choices()
        self._odds = {True: Odds(), False: Odds()}
        """For greedy requests, and for sampled ones."""
        self._costs: dict[Hashable, _Costs] = {}
        self._step_costs: _Costs | None = None
        self._chains: list[_Chain] = []
        self._seconds_to_spend = _MOST_SECONDS_SAVED_UP

    def propose(
        self,
        requests: Sequence[Request],
        rooms: Sequence[int],
        walks: Sequence[Walk | None],
        from_head: Sequence[Sequence[int]],
        most_seconds: float,
    ) -> list[list[int]]:
        """Each request's drafts, fewer than its room. Its walk then stands after them.

        What an MTP head has drafted competes with the other guesses.
        """
        self._chains = []
        self._step_costs = None
        if len(requests) >= self._most_tokens:
            return [[] for _ in requests]
        costs = self._step_costs = self._costs_of(requests)
        if not (self._is_fixed or self._seconds_to_spend >= 0 or any(from_head)):
            return [[] for _ in requests]
        least_chance = 0.0
        most_drafts = self._most_tokens - len(requests)
        if not self._is_fixed:
            least_chance = costs.least_chance
            most_drafts = costs.most_drafts(most_seconds)
        limits = [min(room - 1, most_drafts, MAX_VERIFIED_TOKENS - 1) for room in rooms]
        self._chains = [self._chain(*own, least_chance) for own in zip(requests, limits, walks, from_head, strict=True)]
        for chain in self._chains:
            self._seconds_to_spend -= _SECONDS_PER_REQUEST + _SECONDS_PER_PLACE * len(chain.places)
        counts = self._counts(costs, most_drafts)
        for walk, count in zip(walks, counts, strict=True):
            if walk:
                walk.keep_drafts(count)
        return [chain.tokens[:count] for chain, count in zip(self._chains, counts, strict=True)]

    def learn(
        self,
        work: Sequence[Work],
        chosen: Sequence[Sequence[int]],
        counts: Sequence[int],
        likeliest: Callable[[], Sequence[Likeliest]],
    ) -> None:
        """After the step, given the token of each row and how many of each request's stand. They are now its last.

        `likeliest` gives the best scores of each row.
        """
        if not self._chains:
            return
        all_rows = iter(likeliest())
        for one, chain, tokens, count in zip(work, self._chains, chosen, counts, strict=True):
            rows = list(islice(all_rows, len(tokens)))
            request = one.request
            if request.fault:
                continue
            # The token after the accepted drafts is a verdict too, even on a guess that was not verified.
            for place, token in zip(chain.places, tokens[:count], strict=False):
                self._odds_of(request).judge(place.evidence, place.chances, token)
                request.cursor = request.cursor.after(token, place.copies)
            # The first rejected draft's row tells what the model would have chosen after it. Later rows gain nothing.
            start = request.length - count
            before = request.token_ids[max(0, start - CONTEXT_TOKENS) : start].tolist()
            for depth, token in enumerate(tokens[: count + 1]):
                if token >= 0:
                    self._choices.add(request.scope, [*before, *one.drafts[:depth]][-CONTEXT_TOKENS:], rows[depth])

    def timed(self, num_tokens: int, counts: Sequence[int], seconds: float) -> None:
        """The same step's."""
        costs = self._step_costs
        if not costs:
            return
        earned = _GUESSING_SHARE * seconds
        if costs.seconds and sum(counts) > len(counts):
            without_drafts = costs.seconds[len(counts)] * sum(counts) / len(counts)
            earned += _SHARE_OF_SAVINGS * max(0, without_drafts - seconds)
        self._seconds_to_spend = min(_MOST_SECONDS_SAVED_UP, self._seconds_to_spend + earned)
        costs.add(num_tokens, seconds)

    def _odds_of(self, request: Request) -> Odds:
        return self._odds[not (request.sampling and request.sampling.temperature)]

    def _costs_of(self, requests: Sequence[Request]) -> _Costs:
        """Those of as many requests, with a context of about that length."""
        key = len(requests), (sum(request.length for request in requests) // _CONTEXT_UNIT).bit_length()
        if key not in self._costs:
            self._costs[key] = _Costs(len(requests), self._most_tokens)
        return self._costs[key]

    def _chain(
        self, request: Request, limit: int, walk: Walk | None, from_head: Sequence[int], least_chance: float
    ) -> _Chain:
        chain = _Chain()
        if request.has_processor:  # which may keep a state of its own
            return chain
        cursor = request.cursor = request.cursor.at(request.length)
        chance = 1.0
        while True:
            depth = len(chain.tokens)
            place = self._place(request, depth, cursor, walk, from_head)
            chain.places.append(place)
            if not place.chances or depth >= limit:
                return chain
            token = max(place.chances, key=place.chances.__getitem__)
            chance *= place.chances[token]
            if chance < least_chance or token in request.stop_tokens or (walk and not walk.add_draft(token)):
                return chain
            chain.tokens.append(token)
            chain.chances.append(chance)
            request.token_ids[request.length + depth] = token
            cursor = cursor.after(token, place.copies)._replace(rate=cursor.rate)
            if depth < len(from_head) and token != from_head[depth]:
                from_head = ()

    def _place(
        self, request: Request, depth: int, cursor: Cursor, walk: Walk | None, from_head: Sequence[int]
    ) -> _Place:
        text = request.token_ids[: request.length + depth]
        copies = cursor.copies(text)
        evidence = from_choices(self._choices.shares(request.scope, text[-CONTEXT_TOKENS:].tolist()))
        add_copies(evidence, copies, cursor.rate, range(request.num_prompt_tokens, len(text)))
        if depth < len(from_head):
            add_head(evidence, from_head[depth], depth)
        if walk:
            evidence = constrain(evidence, walk)
        # A host may mark images with other numbers, and a grammar may know more tokens.
        evidence = {token: features for token, features in evidence.items() if 0 <= token < self._vocab_size}
        return _Place(copies, evidence, self._odds_of(request).chances(evidence))

    def _counts(self, costs: _Costs, most_drafts: int) -> list[int]:
        """How many of each chain to verify: the likeliest guesses of all, for the most tokens in a second."""
        ranked = sorted(
            ((chance, index) for index, chain in enumerate(self._chains) for chance in chain.chances), reverse=True
        )
        del ranked[most_drafts:]
        num_drafts = len(ranked) if self._is_fixed else costs.best_count([chance for chance, _ in ranked])
        counts = [0] * len(self._chains)
        for _, index in ranked[:num_drafts]:
            counts[index] += 1
        return counts
