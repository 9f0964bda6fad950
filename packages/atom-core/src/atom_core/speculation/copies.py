"""Finds where in its own text a request may be copying from, even just after it has changed a word."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from atom_core.speculation.ngrams import find_match

_LONGEST_MATCH = 6
_SURE_LENGTH = 4
_MOST_DELETED = 8
_MOST_REPLACING = 2
_MISSES_UNTIL_LOST = 4
_MEMORY = 0.9


class Copy(NamedTuple):
    """An earlier token that may come next."""

    token: int
    source: int
    """Its index in the text."""
    length: int
    """How many of the tokens before it equal the text's last."""
    is_near: bool
    """Whether it is about where the request last copied from."""


class Cursor(NamedTuple):
    """How a request has been copying."""

    end: int = 0
    """The length of the text that it has seen."""
    source: int = 0
    """The index after that of the last token that it copied, or 0."""
    length: int = 0
    """As in `Copy`."""
    misses: int = 0
    """How many tokens it has written since."""
    rate: float = 0.3
    """The share of its latest tokens that were copies."""

    def at(self, end: int) -> "Cursor":
        """For a text of this length. It loses its place if it has missed any tokens."""
        return self if end == self.end else Cursor(end, rate=self.rate)

    def copies(self, text: NDArray[Any]) -> list[Copy]:
        """Those that may follow `text`, the best supported first."""
        found = self._near(text) if self.source else []
        if self.length < _SURE_LENGTH and (match := find_match(text, 1, _LONGEST_MATCH)):
            source = len(text) - len(match.continuation)
            near_length = found[0].length if found else 0
            if match.length > near_length:
                found.insert(0, Copy(int(text[source]), source, match.length, is_near=False))
        return found

    def after(self, token: int, copies: list[Copy]) -> "Cursor":
        """Given the `copies` of the text before the token."""
        hits = [copy for copy in copies if copy.token == token]
        rate = self.rate * _MEMORY + (1 - _MEMORY) * bool(hits)
        is_lost = not self.source or self.misses > _MISSES_UNTIL_LOST
        for copy in hits:
            if copy.is_near or copy.length > 1 or is_lost:  # any common pair of tokens has a match of one
                return Cursor(self.end + 1, copy.source + 1, copy.length + 1, 0, rate)
        return Cursor(self.end + 1, self.source, 0, self.misses + 1, rate)

    def _near(self, text: NDArray[Any]) -> list[Copy]:
        if self.length:
            return [Copy(int(text[self.source]), self.source, self.length, is_near=True)]
        ahead: list[int] = text[self.source : self.source + _MOST_DELETED + 1].tolist()
        last = int(text[-1])
        if last in ahead[:-1]:
            skipped = ahead.index(last) + 1
            return [Copy(ahead[skipped], self.source + skipped, 1, is_near=True)]
        if self.misses > _MOST_REPLACING:
            return []
        return [Copy(ahead[1], self.source + 1, 0, is_near=True)]  # as if the new tokens had replaced one
