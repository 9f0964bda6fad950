"""SGLang's prefill and decode servers. They exchange pages only if their caches have one identity."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from atom_core.hosting.cache_identity import digest_of
from atom_core.hosting.patching import Patch
from atom_sglang.log import logger

_CONNECTION = "sglang.srt.disaggregation.common.conn"
_NAP_SECONDS = 0.001


def patches(identity: dict[str, str]) -> Iterator[Patch]:
    """For a scheduler that has loaded the model with this `identity`, and has no queues yet."""
    reason = "takes no cache from a server with other weights or settings"
    yield Patch(f"{_CONNECTION}:CommonKVManager.__init__", partial(_state_identity, identity), reason)
    yield Patch(f"{_CONNECTION}:CommonKVManager.try_ensure_parallel_info", partial(_shake_hands, identity), reason)
    yield Patch(f"{_CONNECTION}:CommonKVReceiver.invalidate_cached_bootstrap_infos", _forget_server, reason)
    reason = "refuses a prompt that would wait for room without end"
    yield Patch("sglang.srt.disaggregation.decode:DecodePreallocQueue.__init__", _count_reserve, reason)
    reason = "frees a core while a server waits for the other"
    yield Patch("sglang.srt.managers.scheduler:Scheduler.on_idle", _nap, reason, essential=False)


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
