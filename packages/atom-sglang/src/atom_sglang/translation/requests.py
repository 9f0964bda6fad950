"""SGLang's requests, as the decode loop takes them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sglang.srt.runtime_context import get_server_args
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from torch import Tensor

from atom_core.decoding.request import Request
from atom_core.decoding.sampler import Row
from atom_core.runtime.sampling import TOP, Sampling
from atom_sglang.translation import penalties, seeds


@dataclass(eq=False)
class _Request(Request):
    process: Callable[[Tensor], Tensor] | None = None
    """The client's own logit processor."""


def request_of(req: Any, vocab_size: int, audio_slots: int = 0) -> Request:
    """It is made at the end of the prompt, and then lasts through retractions. Its caller gives it pages.

    The first `audio_slots` of SGLang's prompt are placeholders for a recording.
    """
    if not hasattr(req, "atom_request"):
        req.atom_request = _new_request(req, vocab_size, audio_slots)
    request: Request = req.atom_request
    return request


def run_processors(scores: Tensor, rows: Sequence[Row]) -> None:
    """For `SamplerOptions.processor`. Each sees only the row of its own request."""
    for own_scores, row in zip(scores.split(1), rows, strict=True):
        if isinstance(row.request, _Request) and row.request.process:
            own_scores.copy_(row.request.process(own_scores))


def _new_request(req: Any, vocab_size: int, audio_slots: int) -> Request:
    params = req.sampling_params
    stop_tokens = penalties.stop_tokens(req)
    process = _processor(req)
    prompt = req.origin_input_ids[audio_slots:]
    tokens = np.concatenate([np.array(prompt, np.int64), np.array(req.output_ids, np.int64)])
    asked = [TOP] * req.logprob.top_logprobs_num + list(req.logprob.token_ids_logprob or ())
    return _Request(
        tokens.clip(max=vocab_size - 1),  # an image has its hash in place of its tokens
        num_prompt_tokens=len(prompt),
        max_length=len(prompt) + params.max_new_tokens,
        pages=(),
        sampling=_sampling(params, stop_tokens),
        stop_tokens=() if params.ignore_eos else stop_tokens,
        scope=_scope(req),
        has_processor=process is not None,
        process=process,
        asked=np.array(asked, np.int32) if req.return_logprob else None,
        wants_hidden=bool(req.return_hidden_states),
        audio=req.multimodal_inputs.mm_items[0].feature if audio_slots else None,
        position_shift=_position_shift(req.multimodal_inputs),
    )


def _scope(req: Any) -> Hashable:
    """What keeps requests apart in the radix cache. Without one, each is alone."""
    if get_server_args().disable_radix_cache:
        return object()
    return req.extra_key, getattr(req, "cache_salt", None), req.lora_id


def _sampling(params: Any, stop_tokens: set[int]) -> Sampling:
    is_greedy = params.top_k == 1  # which is what SGLang makes of a temperature of 0
    return Sampling(
        logit_bias={int(token): bias for token, bias in (params.logit_bias or {}).items()},
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        min_tokens=params.min_new_tokens,
        stop_tokens=sorted(stop_tokens),
        temperature=0 if is_greedy else params.temperature,
        min_p=params.min_p,
        top_k=params.top_k,
        top_p=params.top_p,
        seed=seeds.seed_of(params),
        penalizes_prompt=False,
        bias_last=True,
        top_p_first=True,
    )


def _processor(req: Any) -> Callable[[Tensor], Tensor] | None:
    if not (req.custom_logit_processor and get_server_args().enable_custom_logit_processor):
        return None
    processor = CustomLogitProcessor.from_str(req.custom_logit_processor)
    params = req.sampling_params.custom_params
    return lambda scores: processor(scores, [params])


def _position_shift(images: Any) -> int:
    if images is None or images.mrope_position_delta is None:
        return 0
    return int(images.mrope_position_delta.flatten()[-1])
