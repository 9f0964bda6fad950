"""Penalties from each request's own tokens, where SGLang keeps its counts with the batch.

Those counts lag by a token under the overlap scheduler, and start again from zero after a retraction.
On a CPU the core's sampler applies the penalties, so no step there needs `add_to_step`.
"""

import copy
import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def is_penalized(request: Any) -> bool:
    """Whether its choice of a token depends on those that it has generated."""
    sampling = request.sampling_params
    penalties = (sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty - 1)
    return any(penalties) or sampling.min_new_tokens > 0


def count_nothing(original: Any, orchestrator: Any, vocab_size: int, batch: Any, penalizers: Any) -> None:
    """Wraps the making of SGLang's own counters."""
    original(orchestrator, vocab_size, batch, set())


def add_to_step(original: Any, cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the making of a `ForwardBatch`."""
    step = original(cls, batch, *args, **kwargs)
    if step.sampling_info is None or not any(map(is_penalized, batch.reqs)):
        return step
    info = step.sampling_info = copy.copy(step.sampling_info)
    info.acc_additive_penalties = torch.zeros(len(batch.reqs), info.vocab_size, device=batch.input_ids.device)
    info.acc_scaling_penalties = torch.ones_like(info.acc_additive_penalties)
    ends = accumulate(batch.extend_lens if batch.forward_mode.is_extend() else [1] * len(batch.reqs))
    for row, (request, length, end) in enumerate(zip(batch.reqs, batch.seq_lens_cpu.tolist(), ends, strict=True)):
        if is_penalized(request):
            generated = _generated(request, length, batch.input_ids[end - 1 : end])
            _penalize(request, generated, info.acc_additive_penalties[row], info.acc_scaling_penalties[row])
    return step


def _generated(request: Any, length: int, newest: Tensor) -> Tensor:
    """The output among a request's first `length` tokens. The scheduler may not have read the `newest` yet."""
    count = length - len(request.origin_input_ids)
    if count <= 0:
        return newest[:0]
    return torch.cat([newest.new_tensor(list(request.output_ids[: count - 1])), newest])


def _penalize(request: Any, generated: Tensor, added: Tensor, scales: Tensor) -> None:
    sampling = request.sampling_params
    added.index_fill_(0, generated, -sampling.presence_penalty)
    added.index_add_(0, generated, added.new_full(generated.shape, -sampling.frequency_penalty))
    scales.index_fill_(0, generated, sampling.repetition_penalty)
    if len(generated) < sampling.min_new_tokens:
        added[[token for token in stop_tokens(request) if token < len(added)]] = -math.inf


def stop_tokens(request: Any) -> set[int]:
    """Those that end a request, and that `min_new_tokens` bans."""
    tokens = {*(request.sampling_params.stop_token_ids or ()), *(request.eos_token_ids or ())}
    if request.tokenizer is not None:
        tokens.update([request.tokenizer.eos_token_id], request.tokenizer.additional_stop_token_ids or ())
    return tokens - {None}
