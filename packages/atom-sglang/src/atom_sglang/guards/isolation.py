"""Keeps what happens to one request in SGLang's scheduler from reaching the others."""

from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.utils.common import ceil_align

from atom_sglang import errors, failures
from atom_sglang.log import logger

_EXACT_LENGTH_RESERVE = 3


def admit(original: Any, scheduler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> None:
    """Some errors depend on what only the scheduler knows, such as a session's history. They would end the server."""
    try:
        original(scheduler, recv_req, *args, **kwargs)
    except Exception as error:
        logger.exception("SGLang failed to admit a request.")
        reason = FINISH_ABORT(str(errors.unreadable(error)), HTTPStatus.BAD_REQUEST)
        abort = AbortReq(rid=recv_req.rid, finished_reason=reason.to_json())
        scheduler.ipc_channels.send_to_tokenizer.send_output(abort, recv_req)


def admit_pooled(original: Any, scheduler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang joins the token types of only those requests that have any, which would shift them onto other texts."""
    length = len(recv_req.input_ids)
    token_types = list(recv_req.token_type_ids or ())[:length]
    recv_req.token_type_ids = token_types + [0] * (length - len(token_types))
    admit(original, scheduler, recv_req, *args, **kwargs)


def fit_into_cache(original: Any, scheduler: Any, req: Any) -> None:
    """SGLang shortens an answer to fit the empty cache, but may then ask for more room than that to start it.

    Such a request would wait without end, and so would all that come after it.
    """
    wanted = req.sampling_params.max_new_tokens
    original(scheduler, req)
    sampling = req.sampling_params
    length = len(req.origin_input_ids)
    reserve = scheduler.page_size + (_EXACT_LENGTH_RESERVE if sampling.ignore_eos else 1)
    room = scheduler.max_total_num_tokens - ceil_align(length, scheduler.page_size) - reserve
    sampling.max_new_tokens = max(min(sampling.max_new_tokens, room), 0)
    if room < (0 if wanted == 0 else 1):
        req.set_finish_with_abort(
            f"ATOM has no room in the cache to continue a prompt of {length} tokens. "
            "Shorten it, or start the server with a larger --max-total-tokens."
        )


def matches_exactly(original: Any, abort: Any, rid: str) -> bool:
    """SGLang matches ids by prefix, so a client that dropped the request "1" would also end "10"."""
    return bool(abort.abort_all or rid == abort.rid)


def abort_exactly(original: Any, scheduler: Any, recv_req: Any) -> Any:
    """As `matches_exactly`, where the comparison is written inline. The others have another id meanwhile."""
    known = {*scheduler.collect_inflight_reqs(), *scheduler.waiting_queue, *scheduler.grammar_manager.grammar_queue}
    known.add(scheduler.chunked_req)
    others = {req: req.rid for req in known if req and not (recv_req.abort_all or req.rid == recv_req.rid)}
    for request in others:
        request.rid = ""
    try:
        return original(scheduler, recv_req)
    finally:
        for request, rid in others.items():
            request.rid = rid


def drop_unread_logprobs(original: Any, processor: Any, batch: Any, result: Any) -> Any:
    """SGLang skips a retracted or finished request but not its prompt's logprobs, which the next one would get."""
    output = result.logits_output if processor.is_generation else None
    if output is not None and output.input_token_logprobs is not None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        parts = zip(batch.reqs, failures.prompt_logprobs(result), strict=True)
        output.input_token_logprobs = torch.cat([part[:0] if _is_skipped(req) else part for req, part in parts])
    return original(processor, batch, result)


def _is_skipped(request: Any) -> bool:
    return bool(request.is_retracted or (request.finished() and request.inflight_middle_chunks <= 0))
