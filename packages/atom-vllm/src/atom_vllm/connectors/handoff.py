"""The `kv_transfer_params` that a router carries from a prefill server's answer to a decode server.

vLLM reads whichever pages they name, and a malformed value ends its engine. So the prefill server adds what its pages
were computed from and their checksums, and the decode server checks both.
"""

import time
from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from cachetools import LRUCache
from vllm.utils.math_utils import cdiv
from vllm.v1.request import RequestStatus

from atom_core.hosting.cache_identity import digest_of
from atom_vllm import compat
from atom_vllm.connectors import config
from atom_vllm.log import logger
from atom_vllm.translation.outputs import ChecksumsByPage

KEY = "kv_transfer_params"
NOT_RECEIVED = (
    "ATOM could not get this prompt's cache from the prefill server, which has stopped, cannot be reached or no longer "
    "has it. Send the request to a prefill server again."
)
NO_ROOM = (
    "ATOM has no room for this request, since transfers from a prefill server have stalled and still hold their pages. "
    "Restart that server, or restore its link."
)
_DEFAULT_LEASE_SECONDS = 30
_SLOWEST_TOKENS_PER_SECOND = 100
_REMEMBERED = 1 << 16

ChecksumsInOrder = list[list[list[int]]]
"""Of the pages that a prefill server offers: by rank, then by group of caches, then in the prompt's order."""
_Int32 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class PageChecks(NamedTuple):
    """What the workers must do for the handoffs of one step, by request id."""

    to_send: dict[str, Sequence[Sequence[int]]]
    """The pages of each group, whose checksums are wanted after the step."""
    to_receive: dict[str, ChecksumsInOrder]
    """Of each request whose transfer begins."""


class _Handoff(msgspec.Struct, kw_only=True):
    """vLLM's fields, and then ATOM's."""

    remote_engine_id: str
    remote_request_id: str
    remote_block_ids: list[list[_Int32]]
    remote_num_tokens: _Int32
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    remote_registration_generation: int
    tp_size: int
    remote_host: str
    remote_port: int
    remote_prefill_cached_tokens: int | None = None
    atom_identity: dict[str, str]
    atom_prompt: str
    atom_pages: ChecksumsInOrder
    atom_checksum: str = ""

    def checksum(self) -> str:
        """A router may change the address, and vLLM adds the count of cached tokens later."""
        kept = msgspec.structs.replace(
            self, remote_host="", remote_port=0, remote_prefill_cached_tokens=None, atom_checksum=""
        )
        return digest_of(msgspec.structs.asdict(kept))


def admit(request: Any, vllm_config: Any) -> None:
    """In the front process, once the request has its salt and its images their names. Raises ValueError."""
    sampling = request.sampling_params
    others = dict(sampling.extra_args or {})
    given = others.pop(KEY, None) or {}
    sampling.extra_args = others
    if given.get("do_remote_prefill"):
        handoff = _read(given, vllm_config)
        if handoff.atom_prompt == _prompt_digest(request):
            others[KEY] = _for_vllm(handoff)
        else:
            logger.warning(
                "ATOM computes request %s itself: the prefill server had another prompt, salt, image or LoRA adapter.",
                request.request_id,
            )
    elif given.get("do_remote_decode"):
        sampling.max_tokens = 1  # the decode server takes the last pages for those of the prompt
        if _ends_in_image(request):
            logger.warning("ATOM leaves request %s to the decode server: it ends in an image.", request.request_id)
        else:
            others[KEY] = {"do_remote_decode": True, "atom_prompt": _prompt_digest(request)}


def _ends_in_image(request: Any) -> bool:
    """The prefill server leaves out the last token, and cannot do that to an image."""
    places = (image.mm_position for image in request.mm_features or ())
    return any(place.offset + place.length == len(request.prompt_token_ids) for place in places)


def _prompt_digest(request: Any) -> str:
    """The salt includes the digest of any LoRA adapter."""
    images = [(image.identifier, image.mm_position.offset) for image in request.mm_features or ()]
    return digest_of([request.prompt_token_ids, request.cache_salt, images])


def _read(params: dict[str, Any], vllm_config: Any) -> _Handoff:
    """The message of its ValueError is worded to follow "ATOM"."""
    try:
        handoff = msgspec.convert(params, _Handoff)
    except msgspec.ValidationError as error:
        raise ValueError(f"cannot read {KEY} ({error})") from None
    if handoff.atom_checksum != handoff.checksum():
        raise ValueError(f"finds that {KEY} were changed on their way")
    own = config.identity_of(vllm_config)
    if differences := [name for name in own if own[name] != handoff.atom_identity.get(name)]:
        raise ValueError(f"cannot use the cache of a prefill server that differs in: {', '.join(differences)}")
    num_ranks = vllm_config.parallel_config.tensor_parallel_size
    num_checksums = [list(map(len, rank)) for rank in handoff.atom_pages]
    if handoff.tp_size != num_ranks or num_checksums != [list(map(len, handoff.remote_block_ids))] * num_ranks:
        raise ValueError(f"finds that {KEY} lack a checksum for each page of each rank")
    return handoff


def _for_vllm(handoff: _Handoff) -> dict[str, Any]:
    fields = {name: value for name, value in msgspec.structs.asdict(handoff).items() if value is not None}
    return {"do_remote_prefill": True, **fields}


def _compute_locally(request: Any) -> None:
    """vLLM then fetches nothing, and still tells the prefill server to free the pages."""
    request.has_failed_kv_load = True


class _Transfer(NamedTuple):
    engine_id: str
    deadline: float


class Handoffs:
    """The scheduler's part."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, connector: Any) -> None:
        self._config = vllm_config
        self._page_sizes = [compat.page_size(group) for group in kv_cache_config.kv_cache_groups]
        self._pages_to_transfer = connector.connector_scheduler.get_exchange_clipped_blocks
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._lease_seconds = extra.get("kv_lease_duration", _DEFAULT_LEASE_SECONDS)
        self._used: LRUCache[tuple[str, str], bool] = LRUCache(_REMEMBERED)
        self._transfers: dict[str, _Transfer] = {}
        """Those under way, by request id. One holds its pages until it ends, even if its request has ended."""
        self._idle_since: float | None = None
        self.page_checksums: dict[str, ChecksumsByPage] = {}
        """Those of the step that has just ended."""

    def screen(self, request: Any) -> None:
        """Before the connector sees a new request. vLLM also sends those that were refused, to have pages freed."""
        params = request.kv_transfer_params
        if not (params and params.get("do_remote_prefill")):
            return
        request.kv_transfer_params = None
        try:
            handoff = _read(params, self._config)
        except ValueError:
            return
        key = (handoff.remote_engine_id, handoff.remote_request_id)
        if key in self._used:  # after the first read, the prefill server gives the pages to other requests
            return
        if not self._has_all_pages(handoff):
            logger.warning("ATOM computes request %s itself: the pages do not match its tokens.", request.request_id)
            return
        self._used[key] = True
        request.kv_transfer_params = _for_vllm(handoff)
        # vLLM pairs pages from the last, so any other count can shift them all. Prompt logprobs add a token.
        if handoff.remote_num_tokens != max(1, request.num_prompt_tokens - 1):
            if not (request.skip_reading_external_kv or request.abort_immediately):
                logger.warning("ATOM computes request %s itself: its prefill had prompt logprobs.", request.request_id)
            _compute_locally(request)

    def _has_all_pages(self, handoff: _Handoff) -> bool:
        """Whether each group has just as many as this server would take for the same tokens."""
        tables = [range(cdiv(handoff.remote_num_tokens, size)) for size in self._page_sizes]
        return list(map(len, handoff.remote_block_ids)) == list(map(len, self._pages_to_transfer(tables)))

    def avoid_stalled_servers(self, requests: dict[str, Any]) -> None:
        """Before a step is scheduled. Each further transfer from such a server would hold more pages."""
        stalled = {self._transfers[request_id].engine_id for request_id in self.overdue()}
        for request in requests.values() if stalled else ():
            params = request.kv_transfer_params or {}
            if params.get("do_remote_prefill") and params["remote_engine_id"] in stalled:
                _compute_locally(request)

    def begin_step(self, scheduled: Any, requests: dict[str, Any], cache: Any) -> PageChecks:
        """For a step that has been scheduled. `cache` is vLLM's manager of pages."""
        checks = PageChecks({}, {})
        for request_id in scheduled.num_scheduled_tokens:
            request = requests[request_id]
            is_prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
            if is_prefill and request.num_computed_tokens >= request.num_prompt_tokens:
                checks.to_send[request_id] = cache.get_block_ids(request_id)
        for request_id, transfer in scheduled.kv_connector_metadata.reqs_to_recv.items():
            if transfer.awaiting_kvs:
                request = requests[request_id]
                params = request.kv_transfer_params
                checks.to_receive[request_id] = params["atom_pages"]
                seconds = self._lease_seconds + request.num_prompt_tokens / _SLOWEST_TOKENS_PER_SECOND
                self._transfers[request_id] = _Transfer(params["remote_engine_id"], time.monotonic() + seconds)
        return checks

    def signed(self, request: Any, params: dict[str, Any]) -> dict[str, Any]:
        """What the connector has returned for a finished prefill, with ATOM's fields."""
        tables = params["remote_block_ids"]  # with a placeholder for each page that a sliding window has left
        own = {
            "atom_identity": config.identity_of(self._config),
            "atom_prompt": request.kv_transfer_params["atom_prompt"],
            "atom_pages": [
                [[sums.get(page, 0) for page in pages] for sums, pages in zip(rank, tables, strict=True)]
                for rank in self.page_checksums[request.request_id]
            ],
        }
        return params | own | {"atom_checksum": msgspec.convert(params | own, _Handoff).checksum()}

    def end_transfers(self, request_ids: Collection[str]) -> None:
        """Whether they have succeeded or not."""
        for request_id in request_ids:
            self._transfers.pop(request_id, None)

    def overdue(self) -> list[str]:
        """The ids of those whose transfer does not end. A peer that freezes or loses its link closes no connection."""
        now = time.monotonic()
        return [request_id for request_id, transfer in self._transfers.items() if now > transfer.deadline]

    def starved(self, requests: dict[str, Any], is_idle: bool) -> list[str]:
        """After each step: the longest request that waits, once only overdue transfers have held it up for a lease."""
        is_stalled = is_idle and 0 < len(self.overdue()) == len(self._transfers)
        queued = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
        waiting = [request for request in requests.values() if request.status in queued] if is_stalled else []
        if not waiting:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        elif time.monotonic() - self._idle_since > self._lease_seconds:
            return [max(waiting, key=lambda request: request.num_tokens).request_id]
        return []
