"""The drafts of a burst, which need no flag and no second model, and of which the host knows nothing."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from atom_core.decoding.request import Request, Work
from atom_core.runtime.grammar import Walk
from atom_core.speculation.estimates import Timings
from atom_core.speculation.guesses import CONTEXT_TOKENS, Choices, Guess, Odds, guess_places

_MAX_DRAFTS = 15
_STEP_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""The tokens of a step with drafts. There are few, since each needs a recording."""
_LEAST_GAIN = 1.02
_LEAST_CHANCE = 0.04
_CONTEXT_UNIT = 512
_REPEATS_PER_TIMING = 4
# While guesses gain nothing, they get this share of the time.
_GUESSING_SHARE = 0.01
_SECONDS_PER_GUESS = 50e-6


@dataclass
class _Chain:
    """One request's guesses."""

    places: list[list[Guess]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    """For each place that may be verified, that its first guess and all before it are right."""


class _Costs:
    """The seconds of a step of some requests, by its tokens."""

    def __init__(self, num_requests: int, most_tokens: int) -> None:
        self.seconds: dict[int, float] = {}
        """Empty until a step has been timed."""
        self._sizes = [num_requests, *(size for size in _STEP_SIZES if num_requests < size <= most_tokens)]
        self._timings = Timings()
        self._last_size = 0
        self._repeats = 0

    def add(self, size: int, seconds: float) -> None:
        self._repeats = self._repeats + 1 if size == self._last_size else 0
        self._last_size = size
        if self._repeats > _REPEATS_PER_TIMING and self._repeats % _REPEATS_PER_TIMING:
            return
        self._timings.add(size, seconds)
        if self._timings:
            self.seconds = dict(zip(self._sizes, self._timings.predict(self._sizes).tolist(), strict=True))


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
        self._seconds_to_spend = 0.0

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
        may_guess = self._seconds_to_spend >= 0 or any(from_head)
        if not (self._is_fixed or (costs.seconds and may_guess)):
            return [[] for _ in requests]
        self._seconds_to_spend -= _SECONDS_PER_GUESS * len(requests)
        self._chains = list(map(self._chain, requests, rooms, walks, from_head))
        counts = self._counts(costs, most_seconds)
        for walk, count in zip(walks, counts, strict=True):
            if walk:
                walk.keep_drafts(count)
        pairs = zip(self._chains, counts, strict=True)
        return [[guesses[0].token for guesses in chain.places[:count]] for chain, count in pairs]

    def learn(self, work: Sequence[Work], chosen: Sequence[Sequence[int]], counts: Sequence[int]) -> None:
        """After the step, given the token of each row and how many of each request's stand. They are now its last."""
        for one, chain, tokens, count in zip(work, self._chains, chosen, counts, strict=False):
            request = one.request
            if request.fault:
                continue
            # The token after the accepted drafts is a verdict too, even on a guess that was not verified.
            for guesses, token in zip(chain.places, tokens[:count], strict=False):
                self._odds_of(request).judge(guesses, token)
            first = max(0, request.length - count - CONTEXT_TOKENS)
            text = request.token_ids[first : request.length].tolist()
            for place in range(len(text) - count, len(text)):
                self._choices.add(request.scope, text[:place][-CONTEXT_TOKENS:], text[place])
            # The row of the first rejected draft tells what the model would have chosen after that.
            if count < len(tokens) and tokens[count] >= 0:
                before = [*text[:-1], one.drafts[count - 1]][-CONTEXT_TOKENS:]
                self._choices.add(request.scope, before, tokens[count], only_if_new=True)
        if sum(counts) > len(counts):
            self._seconds_to_spend = 0

    def timed(self, num_tokens: int, seconds: float) -> None:
        """The same step's."""
        if self._step_costs:
            self._step_costs.add(num_tokens, seconds)
        self._seconds_to_spend = min(0.0, self._seconds_to_spend + _GUESSING_SHARE * seconds)

    def _odds_of(self, request: Request) -> Odds:
        return self._odds[not (request.sampling and request.sampling.temperature)]

    def _costs_of(self, requests: Sequence[Request]) -> _Costs:
        """Those of as many requests, with a context of about that length."""
        key = len(requests), (sum(request.length for request in requests) // _CONTEXT_UNIT).bit_length()
        if key not in self._costs:
            self._costs[key] = _Costs(len(requests), self._most_tokens)
        return self._costs[key]

    def _chain(self, request: Request, room: int, walk: Walk | None, from_head: Sequence[int]) -> _Chain:
        chain = _Chain()
        if request.has_processor:  # which may keep a state of its own
            return chain
        odds = self._odds_of(request)
        chance = 1.0
        history = request.token_ids[: request.length]
        for guesses in guess_places(history, self._choices, request.scope, odds, walk, self._vocab_size, from_head):
            chain.places.append(guesses)
            token = guesses[0].token
            chance *= odds.of(guesses[0])
            fits = len(chain.places) < room and len(chain.places) <= _MAX_DRAFTS and token not in request.stop_tokens
            if not fits or (chance < _LEAST_CHANCE and not self._is_fixed) or (walk and not walk.add_draft(token)):
                break
            chain.chances.append(chance)
        return chain

    def _counts(self, costs: _Costs, most_seconds: float) -> list[int]:
        """How many of each chain to verify: the likeliest guesses of all, for the most tokens in a second."""
        ranked = sorted(
            ((chance, index) for index, chain in enumerate(self._chains) for chance in chain.chances), reverse=True
        )
        num_requests = len(self._chains)
        num_drafts = self._most_tokens - num_requests
        if not self._is_fixed:
            plain = costs.seconds[num_requests]
            # Drafts keep a stream waiting no longer than a burst would, or than about one token.
            longest = max(most_seconds, 1.5 * plain)
            rates = {0: _LEAST_GAIN * num_requests / plain}
            for size, seconds in costs.seconds.items():
                if 0 < size - num_requests <= len(ranked) and seconds <= longest:
                    gain = sum(chance for chance, _ in ranked[: size - num_requests])
                    rates[size - num_requests] = (num_requests + gain) / seconds
            num_drafts = max(rates, key=rates.__getitem__)
        counts = [0] * num_requests
        for _, index in ranked[:num_drafts]:
            counts[index] += 1
        return counts
