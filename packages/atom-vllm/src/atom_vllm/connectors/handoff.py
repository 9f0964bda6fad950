"""The `kv_transfer_params` that a router carries from a prefill server's answer to a decode server.

vLLM reads whichever pages they name, and a malformed value ends its engine. So the prefill server adds what its pages
were computed from and their checksums, and the decode server checks both.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from vllm.v1.request import RequestStatus

from atom_core.hosting.cache_identity import digest_of
from atom_vllm.connectors import config
from atom_vllm.log import logger

KEY = "kv_transfer_params"
NOT_RECEIVED = (
    "ATOM could not get this prompt's cache from the prefill server, which has stopped, cannot be reached or no longer "
    "has it. Send the request to a prefill server again."
)
_DEFAULT_LEASE_SECONDS = 30
_SLOWEST_TOKENS_PER_SECOND = 100
_REMEMBERED = 1 << 16


class PageChecks(NamedTuple):
    """What the workers must do for the handoffs of one step, by request id."""

    to_send: dict[str, Sequence[Sequence[int]]]
    """The pages of each group, whose checksums are wanted after the step."""
    to_receive: dict[str, list[list[list[int]]]]
    """The checksums of a request whose transfer begins: by rank, then by group, for the prompt's last pages."""


class _Handoff(msgspec.Struct, kw_only=True):
    """vLLM's fields, and then ATOM's."""

    remote_engine_id: str
    remote_request_id: str
    remote_block_ids: list[list[int]]
    remote_num_tokens: int
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    remote_registration_generation: int
    tp_size: int
    remote_host: str
    remote_port: int
    remote_prefill_cached_tokens: int | None = None
    atom_identity: dict[str, str]
    atom_prompt: str
    atom_pages: list[list[list[int]]]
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
    return handoff


def _for_vllm(handoff: _Handoff) -> dict[str, Any]:
    fields = {name: value for name, value in msgspec.structs.asdict(handoff).items() if value is not None}
    return {"do_remote_prefill": True, **fields}


class Handoffs:
    """The scheduler's part."""

    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._lease_seconds = extra.get("kv_lease_duration", _DEFAULT_LEASE_SECONDS)
        self._used: LRUCache[tuple[str, str], bool] = LRUCache(_REMEMBERED)
        self._deadlines: dict[str, float | None] = {}
        self.page_checksums: dict[str, list[list[dict[int, int]]]] = {}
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
        if key not in self._used:  # after the first read, the prefill server gives the pages to other requests
            self._used[key] = True
            self._deadlines[request.request_id] = None
            request.kv_transfer_params = _for_vllm(handoff)

    def page_checks(self, scheduled: Any, requests: dict[str, Any], cache: Any) -> PageChecks:
        """For a step that has been scheduled. `cache` is vLLM's manager of pages."""
        checks = PageChecks({}, {})
        for request_id in scheduled.num_scheduled_tokens:
            request = requests[request_id]
            is_prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
            if is_prefill and request.num_computed_tokens >= request.num_prompt_tokens:
                checks.to_send[request_id] = cache.get_block_ids(request_id)
        for request_id, transfer in scheduled.kv_connector_metadata.reqs_to_recv.items():
            if transfer.awaiting_kvs:
                checks.to_receive[request_id] = requests[request_id].kv_transfer_params["atom_pages"]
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

    def overdue(self, requests: dict[str, Any]) -> list[str]:
        """The ids of those whose transfer does not end. A peer that freezes or loses its link closes no connection."""
        now = time.monotonic()
        late = []
        for request_id, deadline in list(self._deadlines.items()):
            request = requests.get(request_id)
            if request is None or request.is_finished() or request.status == RequestStatus.RUNNING:
                del self._deadlines[request_id]
            elif request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
                continue
            elif deadline is None:
                seconds = self._lease_seconds + request.num_prompt_tokens / _SLOWEST_TOKENS_PER_SECOND
                self._deadlines[request_id] = now + seconds
            elif now > deadline:
                late.append(request_id)
        return late
