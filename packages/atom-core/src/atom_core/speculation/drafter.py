"""What every source of drafts is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.budget import logit_rows
from atom_core.speculation.caches import DraftCaches
from atom_core.speculation.records import Requests, Verified


class Draft(NamedTuple):
    """One more token for each request."""

    tokens: Tensor
    """[requests]. NO_TOKEN where there is none."""
    confidences: Tensor
    """[requests], from 0 to 1. They only rank drafts: what each is worth is learned from the verdicts."""

    @classmethod
    def likeliest(cls, model: LanguageModel, hidden: Tensor, num_tokens: int | None = None) -> "Draft":
        """From hidden states [requests, hidden_size], whose logits are never all held at once.

        It chooses among the first `num_tokens` of the vocabulary, or else among all.
        """
        pieces = hidden.split(logit_rows(model.vocab_size))
        best = [model.logits(piece)[:, :num_tokens].softmax(1).max(1) for piece in pieces]
        confidences, tokens = map(torch.cat, zip(*best, strict=True))
        return cls(tokens, confidences.nan_to_num())


class Drafter(ABC):
    """Guesses tokens. It cannot change a request's text, however wrong it is."""

    caches: DraftCaches | None = None
    """None for one that runs no model, and so costs next to nothing."""

    def follow(self, verified: Verified) -> None:  # noqa: B027
        """After every step, whether or not drafts are wanted."""

    @abstractmethod
    def start(self, requests: Requests) -> Iterator[Draft]:
        """Does any work that it has put off. Each draft is then computed only when it is asked for."""
