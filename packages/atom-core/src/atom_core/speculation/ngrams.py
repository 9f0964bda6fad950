"""Prompt lookup: it guesses that a request goes on as it did after the same few tokens before."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from atom_core.speculation.drafter import Draft, Drafter
from atom_core.speculation.records import NO_TOKEN, Requests


class Match(NamedTuple):
    """An earlier copy of a history's ending."""

    length: int
    continuation: NDArray[Any]


def find_match(history: NDArray[Any], shortest: int, longest: int) -> Match | None:
    """The latest earlier copy of the longest ending that has one."""
    ends = (history[:-1] == history[-1]).nonzero()[0]
    if not len(ends):
        return None
    length = 1
    while length < min(longest, len(history)):
        longer = ends[(ends >= length) & (history[ends - length] == history[-1 - length])]
        if not len(longer):
            break
        ends = longer
        length += 1
    return Match(length, history[ends[-1] + 1 :]) if length >= shortest else None


class NgramDrafter(Drafter):
    """The longer a match has held, the more confident it is."""

    def __init__(self, shortest: int, longest: int, vocab_size: int) -> None:
        self._shortest = shortest
        self._longest = longest
        self._vocab_size = vocab_size

    def start(self, requests: Requests) -> Iterator[Draft]:
        matches = [find_match(history, self._shortest, self._longest) for history in requests.histories()]
        if not any(matches):
            return
        lengths = torch.tensor([match.length if match else 0 for match in matches])
        for depth in count():
            tokens = torch.tensor([self._token(match, depth) for match in matches])
            yield Draft(tokens, 1 - 1 / (lengths + depth + 1))

    def _token(self, match: Match | None, depth: int) -> int:
        if match is None:
            return NO_TOKEN
        token = int(match.continuation[depth % len(match.continuation)])  # a short one repeats itself
        return token if 0 <= token < self._vocab_size else NO_TOKEN  # a host may mark images with other numbers
