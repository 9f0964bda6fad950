"""A forward pass on one rank of any layout: its pipeline stage, and its share of the tokens under PCP."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from atom_core.decoding.batches import PADDING, Chunk, batch_of
from atom_core.models.base.language_model import LanguageModel
from atom_core.parallel.groups import Group
from atom_core.runtime.step import PagedBatch, Step

_LEAST_TO_SPLIT = 4
"""Tokens in each piece of a chunk."""


def run_stage(model: LanguageModel, step: Step) -> Tensor:
    """Takes the residual from the stage before, and hands it to the next. Only the last stage's result counts."""
    groups = model.context.groups
    stages = groups.pp
    if not groups.is_first_stage:
        residual = torch.empty(len(step.token_ids), model.hidden_size, dtype=model.context.dtype)
        distributed.recv(residual, group=stages.handle, group_src=stages.rank - 1)
        step = replace(step, embeddings=residual)
    hidden: Tensor = model(step)
    if not groups.is_last_stage:
        distributed.send(hidden.contiguous(), group=stages.handle, group_dst=stages.rank + 1)
    return hidden


class Shares:
    """Divides a step's tokens among the PCP ranks, and pads each share to one length of at least a token.

    A chunk is cut into twice as many pieces as there are ranks. Each rank gets an early and a late one, which evens
    out the keys that they read. A short chunk goes whole to the rank that has the fewest tokens.
    """

    def __init__(self, pcp: Group, counts: Sequence[int]) -> None:
        self._pcp = pcp
        # For each rank: the index of a chunk, and a range of that chunk's tokens.
        self._pieces: list[list[tuple[int, slice]]] = [[] for _ in range(pcp.size)]
        tokens: list[list[int]] = [[] for _ in range(pcp.size)]
        num_pieces = 2 * pcp.size
        first_token = 0
        for index, count in enumerate(counts):
            if count < num_pieces * _LEAST_TO_SPLIT:
                owners = [min(range(pcp.size), key=lambda rank: len(tokens[rank]))]
            else:
                owners = [*range(pcp.size), *reversed(range(pcp.size))]
            for piece, rank in enumerate(owners):
                start = count * piece // len(owners)
                end = count * (piece + 1) // len(owners)
                self._pieces[rank].append((index, slice(start, end)))
                tokens[rank] += range(first_token + start, first_token + end)
            first_token += count
        self._length = max([1, *map(len, tokens)])
        # For each place in each rank's share, the step's token there.
        self._sources = torch.tensor([own + [PADDING] * (self._length - len(own)) for own in tokens])
        self._num_tokens = first_token

    def step(self, whole: Step) -> Step:
        """This rank's."""

        def share(values: Tensor, dim: int = 0) -> Tensor:
            tokens_last = pad(values.movedim(dim, -1), (0, 1))  # padding takes this last one
            return tokens_last[..., self._sources[self._pcp.rank]].movedim(-1, dim)

        return replace(
            whole,
            token_ids=share(whole.token_ids),
            positions=share(whole.positions, -1),
            embeddings=None if whole.embeddings is None else share(whole.embeddings).contiguous(),
            deepstack=None if whole.deepstack is None else share(whole.deepstack),
        )

    def batch(self, chunks: Sequence[Chunk], page_size: int, device: torch.device) -> PagedBatch:
        """This rank's, with the slots of all."""
        own_chunks = []
        for index, tokens in self._pieces[self._pcp.rank]:
            chunk = chunks[index]
            own_chunks.append(chunk._replace(token_ids=chunk.token_ids[tokens], start=chunk.start + tokens.start))
        slots = pad(batch_of(chunks, page_size, device).slots, (0, 1), value=PADDING)
        return replace(batch_of(own_chunks, page_size, device), slots=slots[self._sources.flatten()])

    def gather(self, hidden: Tensor) -> Tensor:
        """The hidden states of the whole step, from each rank's."""
        by_rank = hidden
        if self._pcp.size > 1:
            by_rank = hidden.new_empty(self._pcp.size * self._length, hidden.shape[1])
            self._pcp.all_gather(by_rank, hidden)
        sources = self._sources.flatten().numpy()
        return by_rank[np.argsort(sources)[len(sources) - self._num_tokens :]]
