"""Dynamic RoPE and LongRoPE beyond their original context, where the frequencies depend on the request.

Each request has a RoPE length. A token takes the frequencies of that length, or of the sequence that it ends if that is
longer. A host has three duties: it names each prompt's RoPE length in the step, it shares cached pages only between
requests that agree on it, and it computes a request again from its start when that length changes.
"""

from typing import NamedTuple


class RopeRun(NamedTuple):
    """Consecutive tokens of a step, and the RoPE length of their request."""

    rope_length: int
    num_tokens: int


class LengthRule(NamedTuple):
    """How a model's frequencies follow the length, as they do when transformers generates."""

    original: int
    """The longest sequence that has the original frequencies."""
    recomputes: bool
    """LongRoPE has one other set, with which a request that outgrows the original length is computed again.

    Dynamic RoPE has a set for each length, and a key keeps the one that it was made with.
    """

    def rope_length(self, num_prompt_tokens: int, num_tokens: int) -> int:
        """`num_tokens` counts the prompt and the answer so far. Requests with equal frequencies get equal lengths."""
        if self.recomputes:
            return self.original + 1 if num_tokens > self.original else self.original
        return max(num_prompt_tokens, self.original)


def cache_salt(rope_length: int, salt: str | None) -> str:
    """For every request of an engine that has a `LengthRule`, so that no `salt` of a client's can imitate it."""
    return f"{rope_length}:{salt or ''}"
