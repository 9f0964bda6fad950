"""What one request may return. A host keeps all of it in memory, as Python objects, until the request ends."""

from contextvars import ContextVar
from dataclasses import dataclass

MAX_LOGPROBS = 2**23
MAX_TOKENS = 2**25


@dataclass
class _Tally:
    logprobs: int = 0
    tokens: int = 0


_tally: ContextVar[_Tally] = ContextVar("tally")


def begin_request() -> None:
    """The prompts that this task counts from now on share the limits. Without this, each has them to itself."""
    _tally.set(_Tally())


def count_prompt(*, tokens: int, logprobs: int = 0, samples: int = 1, alone: bool = False) -> str | None:
    """Adds the most that one prompt may return to its request. Returns the refusal, if that is now over a limit.

    `tokens` are those of the prompt and the answer of one sample. Any other number that is reported about a token,
    such as a hidden state's, counts among its `logprobs`. A prompt that is `alone` adds nothing to its request.
    """
    tally = _Tally() if alone else _tally.get(_Tally())
    tally.logprobs += samples * logprobs
    tally.tokens += samples * tokens
    if tally.logprobs > MAX_LOGPROBS:
        return (
            f"ATOM returns at most {MAX_LOGPROBS} logprobs for a request, and this one may need {tally.logprobs}. "
            "Ask for fewer at each position, or for fewer samples, prompts or new tokens."
        )
    if tally.tokens > MAX_TOKENS:
        return (
            f"ATOM holds at most {MAX_TOKENS} tokens for a request, and this one may need {tally.tokens}. "
            "Ask for fewer samples, prompts or new tokens."
        )
    return None


def max_new_tokens(wanted: int | None, prompt_length: int, context_length: int) -> int:
    """The longest answer that fits the context. A request that wants None takes all of it."""
    room = context_length - prompt_length
    return room if wanted is None else min(wanted, room)
