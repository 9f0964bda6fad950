"""Runs a model that a host has loaded as `Runner` would: on pages of its own, and with none of the host's code."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from atom_core.decoding.batches import Chunk
from atom_core.decoding.ranks import run_stage
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.step import Step
from atom_core.standalone.pages import PagePool, page_size_for


@torch.inference_mode()
def hidden_states(
    model: LanguageModel, sequences: Sequence[Sequence[int]], prompt_lengths: Sequence[int]
) -> list[Tensor]:
    """[tokens, hidden_size] for each sequence. Every rank must call this, and only the last stage's result counts.

    The prompts share steps as far as they fit. Then each step has one more token of every sequence.
    Any audio is the window's `test_features`.
    """
    page_size = page_size_for(model)
    pages_each = -(-max(map(len, sequences)) // page_size)
    pages = [range(index * pages_each, (index + 1) * pages_each) for index in range(len(sequences))]
    pieces: list[list[Tensor]] = [[] for _ in sequences]
    with _own_pages(model, len(sequences) * pages_each, page_size) as pool:
        if model.audio_encoder:
            for own_pages in pages:
                pool.listen(model.audio_encoder.window.test_features(), own_pages)
        for spans in _steps(list(map(len, sequences)), prompt_lengths, model.context.max_tokens):
            chunks = [
                Chunk(sequences[index][span.start : span.stop], span.start, pages[index]) for index, span in spans
            ]
            joined = run_stage(model, plan_alike(model, pool, chunks))
            hidden = joined.split_with_sizes([len(span) for _, span in spans])
            for (index, _), states in zip(spans, hidden, strict=True):
                pieces[index].append(states.clone())
    return [torch.cat(states) for states in pieces]


@contextlib.contextmanager
def _own_pages(model: LanguageModel, pages: int, page_size: int) -> Iterator[PagePool]:
    hosts_caches = model.bound_caches
    pool = PagePool(model, pages, page_size)
    try:
        yield pool
    finally:
        pool.unbind()
        for name, tensors in hosts_caches.items():
            model.bind_cache(name, *tensors)


def _steps(
    lengths: Sequence[int], prompt_lengths: Sequence[int], most_tokens: int
) -> Iterator[list[tuple[int, range]]]:
    """For each step, the sequences in it, each with the positions that it computes."""
    done = [0] * len(lengths)
    while done != lengths:
        spans = []
        room = most_tokens
        for index, start in enumerate(done):
            end = min(max(prompt_lengths[index], start + 1), lengths[index], start + room)
            if end > start:
                spans.append((index, range(start, end)))
                room -= end - start
                done[index] = end
        yield spans


def plan_alike(model: LanguageModel, pool: PagePool, chunks: Sequence[Chunk]) -> Step:
    """A step that every DP and PCP rank runs too."""
    groups = model.context.groups
    step, batch = pool.describe(chunks)
    pool.plan(replace(batch, slots=batch.slots.repeat(groups.pcp.size)))
    return replace(step, tokens_across_dp=[len(step.token_ids)] * groups.dp.size)
