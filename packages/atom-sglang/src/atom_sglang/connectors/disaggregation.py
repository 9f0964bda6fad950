"""SGLang's prefill and decode servers. They exchange pages only if their caches have one identity and one prompt."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST, prepare_abort
from torch import Tensor

from atom_core.hosting.cache_identity import digest_of
from atom_core.hosting.patching import Patch
from atom_sglang.log import logger

_CONNECTION = "sglang.srt.disaggregation.common.conn"
_NAP_SECONDS = 0.001
_PROMPT_SLOTS = slice(12, 16)
"""Spare numbers in the row of `cached_tokens` that goes with a request's pages."""
_OTHER_PROMPT = (
    "ATOM takes no cache for this request, since the prefill server had other tokens, images or another cache_salt "
    "for its bootstrap_room. Send both servers the same request, and start them with the same tokenizer, chat "
    "template and truncation."
)


def patches(identity: dict[str, str]) -> Iterator[Patch]:
    """For a scheduler that has loaded the model with this `identity`, and has no queues yet."""
    reason = "takes no cache from a server with other weights or settings"
    yield Patch(f"{_CONNECTION}:CommonKVManager.__init__", partial(_state_identity, identity), reason)
    yield Patch(f"{_CONNECTION}:CommonKVManager.try_ensure_parallel_info", partial(_shake_hands, identity), reason)
    yield Patch(f"{_CONNECTION}:CommonKVReceiver.invalidate_cached_bootstrap_infos", _forget_server, reason)
    reason = "takes no cache of another prompt"
    yield Patch("sglang.srt.disaggregation.utils:MetadataBuffers.set_buf", _state_prompt, reason)
    yield Patch("sglang.srt.disaggregation.decode:DecodeTransferQueue._commit_transfer_to_req", _check_prompt, reason)
    yield Patch(
        "sglang.srt.disaggregation.decode_schedule_batch_mixin:ScheduleBatchDisaggregationDecodeMixin.process_prebuilt",
        _mark_grammars,
        "keeps a grammar from taking a token twice after a retraction",
    )
    reason = "refuses a prompt that would wait for room without end"
    yield Patch("sglang.srt.disaggregation.decode:DecodePreallocQueue.__init__", _count_reserve, reason)
    reason = "frees a core while a server waits for the other"
    yield Patch("sglang.srt.managers.scheduler:Scheduler.on_idle", _nap, reason, essential=False)


def _prompt_digest(req: Any) -> Tensor:
    """Of what the pages hold. Each server tokenizes for itself, and the last token of an answer has no row yet."""
    images = req.multimodal_inputs.mm_items if req.multimodal_inputs else []
    tokens = [*req.origin_input_ids, *req.output_ids[:-1]]
    digest = digest_of([tokens, req._user_cache_salt, [image.cache_key.hex() for image in images]])
    return torch.frombuffer(bytearray.fromhex(digest), dtype=torch.int32)


def _state_prompt(set_buf: Callable[..., None], buffers: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    buffers.cached_tokens[req.metadata_buffer_index, _PROMPT_SLOTS] = _prompt_digest(req)
    set_buf(buffers, req, *args, **kwargs)


def _check_prompt(commit: Callable[..., None], queue: Any, decode_req: Any) -> None:
    """SGLang would drop the end of a longer prompt, and after a shorter one attend to what earlier requests left."""
    req = decode_req.req
    stated = queue.metadata_buffers.cached_tokens[decode_req.metadata_buffer_index, _PROMPT_SLOTS]
    if req.bootstrap_host == FAKE_BOOTSTRAP_HOST or stated.equal(_prompt_digest(req)):
        commit(queue, decode_req)
        return
    logger.error("%s", _OTHER_PROMPT)
    prepare_abort(req, _OTHER_PROMPT, status_code=HTTPStatus.INTERNAL_SERVER_ERROR)
    decode_req.kv_receiver.clear()
    decode_req.kv_receiver = None


def _mark_grammars(process_prebuilt: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang gives the last token to a grammar with no `current_token`, which llguidance and outlines never set."""
    process_prebuilt(batch, *args, **kwargs)
    for req in batch.reqs:
        if req.grammar is not None and req.grammar.current_token is None:
            req.grammar.current_token = req.output_ids[-1]


def _count_reserve(initialize: Callable[..., None], queue: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang admits a prompt only with a reserve, but leaves that out when it asks whether one can ever fit."""
    initialize(queue, *args, **kwargs)
    queue.max_total_num_tokens -= queue.num_reserved_decode_tokens


def _nap(on_idle: Callable[..., None], scheduler: Any) -> None:
    on_idle(scheduler)
    time.sleep(_NAP_SECONDS)


def _labels(identity: dict[str, str]) -> dict[str, str]:
    return {name: f"[{digest_of([name, value])[:16]}]" for name, value in identity.items()}


def _state_identity(
    identity: dict[str, str], initialize: Callable[..., None], manager: Any, args: Any, *others: Any, **kwargs: Any
) -> None:
    """A decode server compares its name for the cache's dtype with a prefill server's, even without ATOM."""
    args.kv_cache_dtype_str = "atom" + "".join(_labels(identity).values())
    initialize(manager, args, *others, **kwargs)


def _shake_hands(identity: dict[str, str], original: Callable[..., bool], manager: Any, bootstrap_addr: str) -> bool:
    """A mismatch fails the requests for that prefill server. SGLang would end the decode server."""
    try:
        return original(manager, bootstrap_addr)
    except RuntimeError as error:
        message = (
            f"ATOM takes no cache from the prefill server at {bootstrap_addr}. "
            f"{_difference(identity, str(error))} Start both with the same checkpoint, install and options."
        )
    logger.error("%s", message)
    for room in list(manager.addr_to_rooms_tracker[bootstrap_addr]):
        manager.record_failure(room, message)
        manager.update_status(room, KVPoll.Failed)
    return False


def _difference(identity: dict[str, str], complaint: str) -> str:
    """SGLang's complaint quotes both servers' names, so a label that they share is in it twice."""
    differing = [name for name, label in _labels(identity).items() if complaint.count(label) == 1]
    return f"It differs in: {', '.join(differing)}." if differing else complaint


def _forget_server(invalidate: Callable[..., None], receiver: Any) -> None:
    """SGLang would connect again without comparing, though another server may have the address by now."""
    with receiver.kv_mgr.connection_lock:
        receiver.kv_mgr.prefill_info_table.pop(receiver.bootstrap_addr, None)
    invalidate(receiver)
