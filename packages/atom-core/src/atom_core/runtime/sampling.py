"""How a request chooses its tokens, and what is reported about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

BANNED_BELOW = -1e6
"""Below this a bias has swamped the model's own logits in float32, so that all tokens tie."""


class Fault(IntEnum):
    """Why a row of logits has no token to choose. It stands in the token's place."""

    NOT_FINITE = -2
    """The model's own logits are not."""
    ALL_BANNED = -3
    """The rules leave no score above `BANNED_BELOW`."""
    OVERFLOW = -4
    """The rules or the temperature make the best score infinite, or any score NaN."""


ALL_BANNED = (
    "ATOM has no token to choose, because this request bans every one. Loosen its logit bias, allowed tokens, "
    "bad words, min_tokens or grammar."
)
OVERFLOW = (
    "ATOM cannot choose a token, because this request makes a score infinite: its logit bias, penalties or logits "
    "processor made the logits overflow. Use milder values."
)


class ThinkingBudget(NamedTuple):
    """Once `num_tokens` have followed the `opening` with no `natural_end`, the `closing` is forced."""

    num_tokens: int
    opening: Sequence[int]
    natural_end: Sequence[int]
    closing: Sequence[int]


@dataclass(frozen=True)
class Sampling:
    """A request's rules, in the order in which they apply. A token id outside the vocabulary is never chosen."""

    allowed_tokens: Sequence[int] = ()
    """If there are any, all others are banned."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    """It counts only the output, as does `frequency_penalty`."""
    min_tokens: int = 0
    stop_tokens: Sequence[int] = ()
    """Banned until the output has `min_tokens`."""
    bad_words: Sequence[Sequence[int]] = ()
    """The token that would complete one of these in the output is banned."""
    thinking_budget: ThinkingBudget | None = None
    temperature: float = 0.0
    """0 takes the likeliest token."""
    min_p: float = 0.0
    top_k: int = 0
    """0 keeps all. Here and in `top_p`, the lower id goes first among tokens that tie."""
    top_p: float = 1.0
    seed: int = 0
    """A draw depends on this, its position and the scores alone."""

    # Hosts differ in what follows.
    penalizes_prompt: bool = True
    """Whether `repetition_penalty` counts the prompt's tokens."""
    bias_last: bool = False
    """Reverses the order of the bias, the repetition penalty and the other two penalties."""
    top_p_first: bool = False
    """Measures `top_p` against all tokens, and not against those that `min_p` and `top_k` keep."""
    stops_if_forced: bool = False
    """Lets a stop token through before `min_tokens` if nothing else is allowed, as at the end of a grammar."""


TOP = -1
"""Asks for the logprob of the likeliest token that its row has not yet reported in this way."""
UNUSED = -2
"""Asks for nothing. It is reported as token 0, at minus infinity."""


class Logprobs(NamedTuple):
    """A row for each position. The first column is that of the token at that position."""

    tokens: Tensor
    """[rows, 1 + asked] in int32."""
    values: Tensor
    """[rows, 1 + asked] in float32."""
    ranks: Tensor
    """[rows] in int32: how many tokens are at least as likely as the first."""
