"""Sizes the chunks of a prompt by the machine's speed, so that a stream beside it keeps moving."""

_STEP_SECONDS = 1.2
_FIRST_TOKENS = 64
_MIN_TOKENS = 32  # with fewer, a step only waits for its weights
_MAX_GROWTH = 4
_PANEL_TOKENS = 16  # the matmuls take as long for one token of a panel as for all


class Pacer:
    """Learns how many prompt tokens make a step of about a second. That falls as a prompt's context grows."""

    def __init__(self) -> None:
        self._tokens = _FIRST_TOKENS

    def prompt_tokens(self, num_decoding: int, multiple_of: int = 1, beside: int = 0) -> int:
        """For the next step, which has `beside` other tokens.

        A prompt gets at least half of it, since a large batch alone may use up the time.
        """
        least = max(_MIN_TOKENS, num_decoding)
        tokens = max(self._tokens, least)
        if (in_whole_panels := tokens - (tokens + beside) % _PANEL_TOKENS) >= least:
            tokens = in_whole_panels
        return -(-tokens // multiple_of) * multiple_of

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        """Takes note of a finished step."""
        if prompt_tokens < _MIN_TOKENS:
            return
        fitting = int(prompt_tokens * _STEP_SECONDS / max(seconds, _STEP_SECONDS / _MAX_GROWTH))
        if seconds > _STEP_SECONDS:
            self._tokens = max(_MIN_TOKENS, min(self._tokens, fitting))
        else:
            # A short step has a low rate, which says nothing against a longer one.
            self._tokens = max(self._tokens, fitting)
