"""What ATOM adds to vLLM's scheduler, or to the user's."""

import time
from collections.abc import Callable, Collection, Hashable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from atom_core.errors import UnsupportedError
from atom_core.hosting.pacing import Pacer
from atom_core.runtime.grammar import Grammar
from atom_core.runtime.long_context import cache_salt
from atom_vllm import compat, failures
from atom_vllm.connectors import handoff, transfers
from atom_vllm.connectors.config import NIXL, connector_of
from atom_vllm.translation import checkpoint, grammars, lora_digests


class StepNotes(NamedTuple):
    """They travel with a `SchedulerOutput`."""

    may_burst: bool
    lora_digests: dict[str, str]
    """Of all unfinished requests that have an adapter. Workers know nothing else of those that wait."""
    scopes: dict[str, Hashable]
    """Of the new requests that share a prefix cache with others."""
    grammars: dict[str, Grammar | None]
    page_checks: handoff.PageChecks | None
    prompt_tokens: int
    start: float


def notes_of(scheduler_output: Any) -> StepNotes:
    """What `AtomScheduler.schedule` has left."""
    notes: StepNotes = scheduler_output.atom_notes
    return notes


def extend_class(get_scheduler_cls: Callable[..., type], config: Any) -> Callable[..., Any]:
    """Wraps the choice of the scheduler's class. Naming one in the config would replace the user's."""
    return partial(_new_scheduler, get_scheduler_cls(config))


def _new_scheduler(chosen: type, *, vllm_config: Any, **arguments: Any) -> Any:
    if checkpoint.is_served(vllm_config):
        if not issubclass(chosen, Scheduler):
            raise UnsupportedError(f"ATOM needs --scheduler-cls to extend vLLM's Scheduler, and {chosen} does not.")
        chosen = type(AtomScheduler.__name__, (AtomScheduler, chosen), {})
        if connector := connector_of(vllm_config):
            transfers.prepare(connector)
    return chosen(vllm_config=vllm_config, **arguments)


class AtomScheduler(Scheduler):
    """Allows bursts, paces prompts, keeps RoPEs and images apart, and ends a request that has no sound answer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self._length_rule = checkpoint.length_rule(config)
        has_handoffs = connector_of(config) == NIXL
        self._handoffs = handoff.Handoffs(config, self.kv_cache_config, self.connector) if has_handoffs else None
        self._on_cpu = config.device_config.device_type == "cpu"
        can_cut_anywhere = config.scheduler_config.enable_chunked_prefill and not self._keeps_images_whole
        has_streams = config.model_config.runner_type == "generate"
        self._pacer = Pacer() if checkpoint.is_paced(config) and can_cut_anywhere and has_streams else None
        if self._on_cpu and (speculation := checkpoint.speculation_of(config)) and not speculation.in_bursts:
            # Without a table of counts, vLLM would pad a new request of one token with drafts, to fit a graph.
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
            if speculation.model:  # the draft's caches need pages ahead, which n-grams do not
                self.num_lookahead_tokens = speculation.max_drafts

    def add_request(self, request: Any) -> None:
        """The request is a new one, or the next piece of a prompt that is streamed."""
        if self._handoffs:
            self._handoffs.screen(request)
        else:  # the cache on disk would read options from them
            request.kv_transfer_params = None
        super().add_request(request)
        self._follow_length(request.request_id)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        num_decoding = sum(request.num_computed_tokens >= request.num_prompt_tokens for request in self.running)
        decode_tokens = num_decoding * (1 + self.num_spec_tokens)
        most_tokens: int = self.max_num_scheduled_tokens
        if self._pacer and self._has_a_stream_to_hold_up():
            # To cache a recurrent state, vLLM ends chunks only between blocks.
            unit = self.cache_config.block_size if self.need_mamba_block_aligned_split else 1
            paced = decode_tokens + self._pacer.prompt_tokens(num_decoding, multiple_of=unit, beside=decode_tokens)
            self.max_num_scheduled_tokens: int = min(most_tokens, paced)
        if self._handoffs:
            self._handoffs.avoid_stalled_servers(self.requests)
        output = super().schedule(*args, **kwargs)
        self.max_num_scheduled_tokens = most_tokens

        with_loras = [request for request in self.requests.values() if request.lora_request] if self.lora_config else []
        scheduled = [self.requests[request_id] for request_id in output.num_scheduled_tokens]
        sharing = output.scheduled_new_reqs if self.cache_config.enable_prefix_caching else ()
        checks = self._handoffs.begin_step(output, self.requests, self.kv_cache_manager) if self._handoffs else None
        output.atom_notes = StepNotes(
            may_burst=all(map(_takes_bursts, scheduled)),
            lora_digests={one.request_id: lora_digests.stamped_digest(one.lora_request) for one in with_loras},
            scopes={new.req_id: _scope(self.requests[new.req_id]) for new in sharing},
            grammars={one.request_id: grammars.to_follow(self.vllm_config, one) for one in scheduled},
            page_checks=checks,
            prompt_tokens=output.total_num_scheduled_tokens - decode_tokens,
            start=time.perf_counter(),
        )
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        notes = notes_of(scheduler_output)
        if self._pacer:
            self._pacer.observe(notes.prompt_tokens, time.perf_counter() - notes.start)
        if self._on_cpu and not self.num_spec_tokens:
            self._count_bursts(model_runner_output)
        causes = getattr(model_runner_output, "causes", {})
        if notes.lora_digests:
            # Any other NaN would come again from the same tokens, but that of a lost LoRA adapter would not.
            self._forget_pages(scheduler_output, notes.lora_digests.keys() & _spoiled(model_runner_output, causes))
        if self._handoffs:
            self._handoffs.page_checksums = model_runner_output.page_checksums
            causes = causes | self._failed_by_transfers(self._handoffs, scheduler_output, model_runner_output)
        # vLLM then passes over them, as over any request that was aborted in flight.
        failed = self.finish_requests(list(causes), RequestStatus.FINISHED_ERROR) if causes else ()
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        _give_causes(by_client, {request: causes[request.request_id] for request in failed})
        for request_id in scheduler_output.num_scheduled_tokens:
            self._follow_length(request_id)
        return by_client

    def _failed_by_transfers(self, handoffs: handoff.Handoffs, scheduled: Any, output: Any) -> dict[str, str]:
        """Their causes by id. Pages that a transfer may yet write cannot be used to compute a request again."""
        transferred = output.kv_connector_output
        handoffs.end_transfers(transferred.finished_recving or ())
        failed = [*handoffs.overdue(), *(() if self.recompute_kv_load_failures else transferred.failed_recving)]
        is_idle = not (scheduled.total_num_scheduled_tokens or transferred.finished_recving)
        starved = handoffs.starved(self.requests, is_idle and self.pause_state == PauseState.UNPAUSED)
        return dict.fromkeys(failed, handoff.NOT_RECEIVED) | dict.fromkeys(starved, handoff.NO_ROOM)

    def _connector_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        keeps_pages, params = super()._connector_finished(request)
        return keeps_pages, self._handoffs.signed(request, params) if self._handoffs and params else params

    def _try_schedule_encoder_inputs(
        self, request: Any, num_computed_tokens: int, num_new_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Despite --disable-chunked-mm-input, older releases cut an image that is cached or that starts a step."""
        for place in (image.mm_position for image in request.mm_features if self._keeps_images_whole):
            if place.offset < num_computed_tokens + num_new_tokens < place.offset + place.length:
                num_new_tokens = max(0, place.offset - num_computed_tokens)
        return super()._try_schedule_encoder_inputs(request, num_computed_tokens, num_new_tokens, *args, **kwargs)

    @property
    def _keeps_images_whole(self) -> bool:
        # A recording takes no place among the prompt's tokens.
        return bool(self.scheduler_config.disable_chunked_mm_input and not self.is_encoder_decoder)

    def _has_a_stream_to_hold_up(self) -> bool:
        requests = [*self.running, *islice(self.waiting, 2)]
        kinds = (request.sampling_params.output_kind for request in requests)
        return len(requests) > 1 and any(kind != RequestOutputKind.FINAL_ONLY for kind in kinds)

    def _count_bursts(self, output: Any) -> None:
        """Each token but a burst's last has also been computed."""
        for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
            if len(tokens) > 1 and (request := self.requests.get(request_id)):
                request.num_computed_tokens += len(tokens) - 1

    def _forget_pages(self, scheduler_output: Any, request_ids: Collection[str]) -> None:
        """vLLM offers a page to other requests as soon as it is scheduled, and these requests' pages may hold NaN."""
        cache = self.kv_cache_manager
        # A request that was aborted during its step has already given its pages back.
        tables = [new.block_ids for new in scheduler_output.scheduled_new_reqs if new.req_id in request_ids]
        tables += [cache.get_block_ids(request_id) for request_id in request_ids if request_id in self.requests]
        if pages := {page for table in tables for group in table for page in group}:
            cache.evict_blocks(pages)

    def _follow_length(self, request_id: str) -> None:
        """Salts a request's pages with its RoPE length. If that has changed, the request gives up those that it has."""
        request = self.requests.get(request_id)
        if self._length_rule is None or request is None or request.is_finished():
            return
        rope_length = self._length_rule.rope_length(request.num_prompt_tokens, request.num_tokens)
        if not hasattr(request, "atom_rope_length"):
            request.atom_own_salt = request.cache_salt
        elif rope_length == request.atom_rope_length:
            return
        elif request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic())
        elif request.num_computed_tokens:  # it waits with its pages for a prompt that is streamed
            self._free_request_blocks(request)
            request.num_computed_tokens = 0
        request.atom_rope_length = rope_length
        request.cache_salt = cache_salt(rope_length, request.atom_own_salt)
        request.block_hashes.clear()
        request.update_block_hashes()


def _takes_bursts(request: Any) -> bool:
    """A prompt that is streamed would go on from recurrent state that has seen tokens past a stop."""
    params = request.sampling_params
    return params is not None and not request.resumable and (not params.stop or compat.drops_tokens_after_stop())


def _scope(request: Any) -> Hashable:
    """What keeps requests apart in the prefix cache."""
    lora = request.lora_request
    return request.cache_salt, lora and (lora.lora_name, lora_digests.stamped_digest(lora))


def _spoiled(output: Any, causes: dict[str, str]) -> set[str]:
    """The requests whose results were not finite."""
    pooled = zip(output.req_ids, output.pooler_output or (), strict=False)
    spoiled = {request_id for request_id, result in pooled if result is not None and not result.isfinite().all()}
    return spoiled | {request_id for request_id, cause in causes.items() if cause not in failures.OWN_DOING}


def _give_causes(by_client: dict[int, Any], failed: dict[Any, str]) -> None:
    """Each failed request's last output has its cause as the stop reason."""
    for outputs in by_client.values():
        for output in outputs.outputs:
            # Failed transfers are among the causes, which leaves vLLM only grammars to fail a request for.
            if output.finish_reason == FinishReason.ERROR:
                output.stop_reason = failures.BAD_GRAMMAR
    for request, cause in failed.items():
        last_word = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=cause,
            events=request.take_events(),
            trace_headers=request.trace_headers,
        )
        compat.append_output(by_client.setdefault(request.client_index, EngineCoreOutputs()), last_word)
