"""A host's grammar, which the decode loop follows ahead of the host."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]
"""[words], with a bit set for each token that is allowed."""
WORD_BITS = 32


class Grammar(Protocol):
    """It stands after its request's tokens, and the loop leaves it there."""

    def mask(self) -> Mask:
        """For the next token, in memory of its own."""

    def accept(self, token: int) -> bool:
        """Goes past a token that its mask allows. If it would end or fail there, it stays and returns False."""

    def roll_back(self, count: int) -> None:
        """Takes back the last tokens that it has accepted."""


class Walk:
    """Takes a grammar through a request's new tokens and its drafts, and back again."""

    def __init__(self, grammar: Grammar, mask: Mask) -> None:
        """`mask` is the grammar's where it stands."""
        self.masks = [mask]
        """For the next token, and after each draft."""
        self._grammar = grammar
        self._num_tokens = 0

    def allows(self, token: int) -> bool:
        """As the next draft."""
        word, bit = divmod(token, WORD_BITS)
        mask = self.masks[-1]
        return word < len(mask) and bool(int(mask[word]) >> bit & 1)

    def choices(self, most: int) -> list[int]:
        """The tokens that may be the next draft, or none if there are more than `most`."""
        mask = self.masks[-1]
        if np.count_nonzero(mask) > most:
            return []
        words = np.flatnonzero(mask)
        in_word, bits = np.nonzero(np.unpackbits(mask[words, None].view(np.uint8), axis=1, bitorder="little"))
        tokens: list[int] = (words[in_word] * WORD_BITS + bits).tolist()
        return tokens if len(tokens) <= most else []

    def add_draft(self, token: int) -> bool:
        """Returns False, and changes nothing, if the grammar cannot go on from it."""
        if not (self.allows(token) and self._grammar.accept(token)):
            return False
        self.masks.append(self._grammar.mask())
        return True

    def keep_drafts(self, count: int) -> None:
        """Takes back the others."""
        if dropped := len(self.masks) - 1 - count:
            self._grammar.roll_back(dropped)
            del self.masks[count + 1 :]

    def advance(self, num_accepted: int, token: int) -> bool:
        """Goes past the accepted drafts, and the token after them. Returns whether the grammar goes on."""
        self.keep_drafts(num_accepted)
        goes_on = self.add_draft(token)
        self._num_tokens += len(self.masks) - 1
        del self.masks[:-1]
        return goes_on

    def rewind(self) -> None:
        """Leaves the grammar as it was given."""
        if count := self._num_tokens + len(self.masks) - 1:
            self._grammar.roll_back(count)
