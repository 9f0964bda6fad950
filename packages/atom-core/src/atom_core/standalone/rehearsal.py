"""Steps that a GPU host runs before it has any cache, to choose kernels and to learn what memory they take."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from atom_core.decoding.batches import Chunk
from atom_core.kernels.tuning import TunedKernels
from atom_core.models.base.language_model import LanguageModel
from atom_core.standalone.guest import plan_alike
from atom_core.standalone.pages import PagePool, page_size_for


@torch.inference_mode()
def rehearse(model: LanguageModel, max_requests: int) -> None:
    """The longest prompt and the largest batch, on caches that are freed afterwards. Every rank must call this."""
    kernels = model.kernels
    page_size = page_size_for(model)
    max_tokens = model.context.max_tokens
    pages = range(-(-max_tokens // page_size))
    pool = PagePool(model, len(pages), page_size, state_pages=1)
    with kernels.rehearsal() if isinstance(kernels, TunedKernels) else nullcontext():
        _run(model, pool, [Chunk([0] * max_tokens, 0, pages)])
        # They all write the same row, which nothing reads later.
        _run(model, pool, [Chunk([0], 0, [0])] * min(max_requests, max_tokens))
    pool.unbind()


def _run(model: LanguageModel, pool: PagePool, chunks: Sequence[Chunk]) -> None:
    context = model.context
    residual = None
    if not context.groups.is_first_stage:
        num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
        residual = torch.zeros(num_tokens, model.hidden_size, dtype=context.dtype, device=context.device)
    hidden = model(replace(plan_alike(model, pool, chunks), embeddings=residual))
    if context.groups.is_last_stage:
        model.logits(hidden[: len(chunks)])
