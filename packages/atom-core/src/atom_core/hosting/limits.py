"""What one request may return. A host keeps all of it in memory, as Python objects, until the request ends."""

from dataclasses import dataclass

MOST_LOGPROBS = 2**23
MOST_TOKENS = 2**25


@dataclass
class Tally:
    """The most that a request may return, over all of its prompts and samples."""

    logprobs: int = 0
    """Any other number that is reported about a token, such as a hidden state's, counts as one too."""
    tokens: int = 0
    """Of the prompt and the answer, for each sample."""

    def add(self, *, logprobs: int, tokens: int) -> None:
        self.logprobs += logprobs
        self.tokens += tokens

    def excess(self) -> str | None:
        """The refusal, if the request is over a limit."""
        if self.logprobs > MOST_LOGPROBS:
            return (
                f"ATOM returns at most {MOST_LOGPROBS} logprobs for a request, and this one may need {self.logprobs}. "
                "Ask for fewer at each position, or for fewer samples, prompts or new tokens."
            )
        if self.tokens > MOST_TOKENS:
            return (
                f"ATOM holds at most {MOST_TOKENS} tokens for a request, and this one may need {self.tokens}. "
                "Ask for fewer samples, prompts or new tokens."
            )
        return None
