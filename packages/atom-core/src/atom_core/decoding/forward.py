"""The forward pass of any step: prompts, decodes and drafts, with images, on any layout of ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.decoding.batches import CacheGroup, Chunk, batch_of, step_of
from atom_core.decoding.ranks import Shares, run_stage
from atom_core.decoding.request import Request, Work
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.images import image_spans
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import PagedBatch, Step


class Pass(NamedTuple):
    """A step that has been computed."""

    step: Step
    batches: Sequence[PagedBatch]
    """For each group of caches."""
    hidden: Tensor
    """[tokens, hidden_size], valid until the next pass."""


def forward(
    model: LanguageModel,
    groups: Sequence[CacheGroup],
    work: Sequence[Work],
    across_dp: Sequence[int] | None = None,
    wanted: Sequence[int] | None = None,
) -> Pass:
    """Drafts must follow their requests' tokens, and `num_computed` stays as it was.

    With no work it runs a token of padding, as an idle DP rank must. `wanted` is as in `Step`.
    """
    context = model.context
    chunks = [_chunk(model, one) for one in work]
    step = step_of(model, chunks, {name: plan for group in groups for name, plan in group.plans.items()})
    step = _with_extras(model, replace(step, tokens_across_dp=across_dp), work)
    spans = _image_spans(work) if model.images_see_ahead else None
    shares = None
    if context.groups.pcp.size > 1 or not work:
        shares = Shares(context.groups.pcp, [one.num_tokens for one in work])
        step = shares.step(step)
    else:
        step = replace(step, wanted=wanted)

    batches = []
    for index, group in enumerate(groups):
        paged = [chunk._replace(pages=one.request.pages[index]) for chunk, one in zip(chunks, work, strict=True)]
        if group.is_cross:
            _listen(model, group, paged, work)
        page_size = ONE_PAGE if group.is_cross else group.page_size  # where tokens have no slots of their own
        batch = (shares.batch if shares else batch_of)(paged, page_size, context.device)
        batches.append(replace(batch, image_spans=spans))
        group.update(batches[-1])
    hidden = run_stage(model, step)
    if shares and work and context.groups.is_last_stage:
        hidden = shares.gather(hidden)
    return Pass(step, batches, hidden)


def _listen(model: LanguageModel, group: CacheGroup, chunks: Sequence[Chunk], work: Sequence[Work]) -> None:
    for chunk, one in zip(chunks, work, strict=True):
        if chunk.start == 0:
            model.listen(one.request.audio, group.plans, torch.as_tensor(chunk.pages))


def _chunk(model: LanguageModel, work: Work) -> Chunk:
    request = work.request
    start = request.num_computed
    rule = model.length_rule
    return Chunk(
        request.token_ids[start : start + work.num_tokens],
        start,
        pages=(),
        has_drafts=bool(work.drafts),
        lora=request.lora,
        rope_length=rule and rule.rope_length(request.num_prompt_tokens, request.length),
        prompt_len=request.num_prompt_tokens,
    )


def _with_extras(model: LanguageModel, step: Step, work: Sequence[Work]) -> Step:
    """What only some requests have."""
    requests = [one.request for one in work]
    if any(request.prompt_positions is not None or request.position_shift for request in requests):
        step = replace(step, positions=torch.cat([_axis_positions(model, one) for one in work], dim=-1))
    if any(request.token_types is not None for request in requests):
        step = replace(step, token_types=torch.cat(list(map(_token_types, work))))
    if model.context.groups.is_first_stage and any(request.images for request in requests):
        step = _with_images(model, step, work)
    return step


def _axis_positions(model: LanguageModel, work: Work) -> Tensor:
    request = work.request
    start = request.num_computed
    positions = (torch.arange(start, start + work.num_tokens) + request.position_shift).repeat(*model.position_axes, 1)
    if request.prompt_positions is not None:
        in_prompt = request.prompt_positions[:, start : start + work.num_tokens]
        positions[:, : in_prompt.shape[1]] = in_prompt
    return positions


def _token_types(work: Work) -> Tensor:
    request = work.request
    if request.token_types is None:
        return torch.zeros(work.num_tokens, dtype=torch.int64)
    return request.token_types[request.num_computed : request.num_computed + work.num_tokens]


def _image_spans(work: Sequence[Work]) -> Tensor | None:
    starts = [one.request.num_computed for one in work]
    spans = [[span for image in one.request.images for span in image.spans] for one in work]
    return image_spans(starts, [one.num_tokens for one in work], spans)


def _with_images(model: LanguageModel, step: Step, work: Sequence[Work]) -> Step:
    places: list[int] = []
    rows: list[Tensor] = []
    first_token = 0
    for one in work:
        for positions, embeddings in _image_rows(one.request, one.num_tokens):
            shift = first_token - one.request.num_computed
            places += range(positions.start + shift, positions.stop + shift)
            rows.append(embeddings)
        first_token += one.num_tokens
    if not rows:
        return step
    with model.using_loras(step.loras):
        embeddings = model.embed(step.token_ids)
    embeddings[places], of_images = model.split_embeddings(torch.cat(rows))
    deepstack = None
    if of_images is not None:
        deepstack = of_images.new_zeros(len(embeddings), *of_images.shape[1:])
        deepstack[places] = of_images
    if model.token_under_images is not None:
        step = replace(step, token_ids=step.token_ids.index_fill(0, torch.tensor(places), model.token_under_images))
    return replace(step, embeddings=embeddings, deepstack=deepstack)


def _image_rows(request: Request, num_tokens: int) -> list[tuple[range, Tensor]]:
    """The positions among the request's next tokens that images take, and their rows."""
    found = []
    for image in request.images:
        first_row = 0
        for span in image.spans:
            positions = range(max(span.start, request.num_computed), min(span.stop, request.num_computed + num_tokens))
            if positions:
                if image.embeddings is None:
                    raise ValueError(f"The step reaches an image at position {span.start}, which has no embeddings.")
                found.append(
                    (positions, image.embeddings[first_row + positions.start - span.start :][: len(positions)])
                )
            first_row += len(span)
    return found
