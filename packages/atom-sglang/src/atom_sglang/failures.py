"""Fails a request, and it alone, when its logits hold no token to choose.

A step notes a fault for each row on the model's device, and makes the row harmless. The scheduler reads the notes
when it takes the step's tokens, so it waits for a GPU only after a chunk of a prompt that goes on.
On a CPU the core's sampler finds the faults, and only a prompt's own logits are judged here.
"""

from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from torch import Tensor

from atom_core.decoding.loop import explain
from atom_core.runtime.sampling import BANNED_BELOW, Fault
from atom_sglang import compat
from atom_sglang.errors import RequestError

# Above this a logit overflows at the lowest temperature.
_OVERFLOW_ABOVE = 1e32
_ERROR_TYPE = "AtomLogitsError"
_NO_FAULT = 0


class _Faults:
    """The first fault of each row of a step."""

    def __init__(self, logits: Tensor) -> None:
        self._codes = torch.zeros(len(logits), dtype=torch.int8, device=logits.device)
        self._on_host = self._codes
        self._copied = torch.cuda.Event() if logits.is_cuda else None

    def note(self, fault: Fault, rows: Tensor, logits: Tensor) -> None:
        """`rows` is a mask. Those rows of `logits` become zeros, which every sampler can draw from."""
        if logits.is_cpu and not rows.any():
            return
        logits.masked_fill_(rows[:, None], 0)
        self._codes.masked_fill_(rows & (self._codes == _NO_FAULT), fault)
        if self._copied is not None:
            self._on_host = self._codes.to("cpu", non_blocking=True)
            self._copied.record()

    @property
    def is_sound(self) -> Tensor:
        """A mask of the rows with no fault."""
        return self._codes == _NO_FAULT

    def read(self) -> list[int]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host.tolist()


class _Found(list[int]):
    """As `_Faults`, once they are known."""

    def read(self) -> list[int]:
        return self


def note_found(logits_output: Any, faults: Sequence[Fault | None]) -> None:
    """Takes the faults that the core has found, in the rows that have none yet."""
    noted = getattr(logits_output, "atom_faults", None)
    earlier = [_NO_FAULT] * len(faults) if noted is None else noted.read()
    logits_output.atom_faults = _Found(old or new or _NO_FAULT for old, new in zip(earlier, faults, strict=True))


def after_forward(original: Any, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Judges the model's own logits, before a mask can hide a NaN. This lies outside any captured graph."""
    result = original(runner, forward_batch, *args, **kwargs)
    if runner.is_generation:
        judge_logits(result.logits_output)
    return result


def judge_logits(logits_output: Any) -> None:
    """Starts the notes on a step's rows, with those that are not finite."""
    logits = logits_output.next_token_logits
    logits_output.atom_faults = _Faults(logits)
    finite = logits.amax(dim=-1).isfinite() & logits.amin(dim=-1).isfinite()
    logits_output.atom_faults.note(Fault.NOT_FINITE, ~finite, logits)


def before_sampling(
    original: Any, sampler: Any, logits_output: Any, sampling_info: Any, *args: Any, **kwargs: Any
) -> Any:
    """Judges what penalties, grammars, biases and custom processors have left."""
    logits = logits_output.next_token_logits
    sampling_info = compat.apply_custom_processors(sampler, logits, sampling_info)
    row_max = logits.amax(dim=-1)
    logits_output.atom_faults.note(Fault.ALL_BANNED, row_max < BANNED_BELOW, logits)
    logits_output.atom_faults.note(Fault.OVERFLOW, row_max.isnan() | (row_max > _OVERFLOW_ABOVE), logits)
    return original(sampler, logits_output, sampling_info, *args, **kwargs)


def after_chunk(original: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang puts a prompt's chunk in the radix cache before it reads the step's result, so this one cannot wait."""
    result = original(scheduler, batch, *args, **kwargs)
    request = scheduler.chunked_req
    if request is not None and batch.forward_mode.is_extend() and request in batch.reqs:
        row = batch.reqs.index(request)
        if scheduler.is_generation:
            is_spoiled = result.logits_output.atom_faults.read()[row] == Fault.NOT_FINITE
        else:
            is_spoiled = not result.embeddings[row].isfinite().all()
        request.skip_radix_cache_insert |= is_spoiled
    return result


def before_results(original: Any, scheduler: Any, batch: Any, result: Any) -> Any:
    """Marks the requests whose rows had a fault, just before SGLang gives them their tokens."""
    if batch.reqs:
        find = _faulty_requests if scheduler.is_generation else _faulty_pooled_requests
        for request, fault in find(batch, result):
            if not (request.finished() or request.is_retracted or request.discard_output_reason):
                request.discard_output_reason = _reason(fault, scheduler)
                request.skip_radix_cache_insert = True
    return original(scheduler, batch, result)


def finish(original: Any, request: Any, new_accepted_len: int = 1) -> Any:
    """SGLang heeds the mark only after a prompt, and a grammar's complaint about the token would replace it."""
    if request.discard_output_reason and not request.finished():
        request.to_finish = request.discard_output_reason
        request.finished_len = len(request.output_ids) - new_accepted_len
    return original(request, new_accepted_len)


async def report(original: Any, manager: Any, out: Any, state: Any, is_stream: bool) -> Any:
    """In the front process. SGLang would end a stream with an ordinary chunk, which a client may take for success."""
    last_chunk = await original(manager, out, state, is_stream)
    reason = out["meta_info"]["finish_reason"]
    if reason.get("err_type") == _ERROR_TYPE:
        raise RequestError(reason["message"], reason["status_code"])
    return last_chunk


def _faulty_requests(batch: Any, result: Any) -> Iterator[tuple[Any, int]]:
    output = result.logits_output
    if output.input_token_logprobs is not None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        for request, logprobs in zip(batch.reqs, prompt_logprobs(result), strict=True):
            if request.return_logprob and not logprobs.isfinite().all():
                yield request, Fault.NOT_FINITE
    for request, fault in zip(batch.reqs, output.atom_faults.read(), strict=True):
        if fault and not compat.prompt_continues(request, batch):
            yield request, fault


def _faulty_pooled_requests(batch: Any, result: Any) -> Iterator[tuple[Any, int]]:
    for request, pooled in zip(batch.reqs, result.embeddings, strict=True):
        if not pooled.isfinite().all() and not compat.prompt_continues(request, batch):
            yield request, Fault.NOT_FINITE


def prompt_logprobs(result: Any) -> tuple[Tensor, ...]:
    """Each request's part of the logprobs that a step computed for prompt tokens."""
    spans = zip(result.extend_logprob_start_len_per_req, result.extend_input_len_per_req, strict=True)
    parts: tuple[Tensor, ...] = result.logits_output.input_token_logprobs.split([end - start for start, end in spans])
    return parts


def _reason(fault: int, scheduler: Any) -> Any:
    message = explain(scheduler.tp_worker.model_runner.model.core, Fault(fault))
    status = HTTPStatus.INTERNAL_SERVER_ERROR if fault == Fault.NOT_FINITE else HTTPStatus.BAD_REQUEST
    return FINISH_ABORT(message, status, _ERROR_TYPE)
