"""ATOM's model runner on a CPU: from a `SchedulerOutput`, through the core's decode loop, to a `ModelRunnerOutput`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.utils import allocate_kv_cache, copy_kv_cache_blocks_inplace

from atom_core.decoding.batches import CacheGroup
from atom_core.decoding.forward import forward
from atom_core.decoding.loop import DecodeLoop, explain
from atom_core.decoding.request import Request, Work
from atom_core.decoding.sampler import SamplerOptions
from atom_core.runtime.lora import LoraRun, one_row_each
from atom_vllm import compat
from atom_vllm.connectors.config import connector_of
from atom_vllm.connectors.transfers import Transfers
from atom_vllm.scheduler import notes_of
from atom_vllm.translation import grammars, outputs
from atom_vllm.translation.lazy_zeros import LazyZeros
from atom_vllm.translation.lora import LoraManager, RequestLoras
from atom_vllm.translation.pooling import PoolingRequests
from atom_vllm.translation.processors import Processors
from atom_vllm.translation.requests import Translator


class AtomRunner:
    """Keeps the core's record of each running request in step with the scheduler's."""

    def __init__(self, vllm_config: Any, model: Any) -> None:
        """`model` is an `AtomModel` of any kind."""
        self.model = model
        self.drafts: Any = None
        """For the next step, until the engine takes them."""
        self.encoded_images: dict[str, Tensor] = {}
        """By each image's identifier, until the scheduler frees them."""
        self.kv_caches: dict[str, Tensor] = {}
        """By layer, as a KV connector registers them."""
        self.transfers: Transfers | None = None
        lora_config = vllm_config.lora_config
        self.lora_manager = LoraManager(model.core, lora_config.max_cpu_loras if lora_config else 0)
        self.pooling = None if model.core.context.task == "generate" else PoolingRequests(model.pooler)
        self._config = vllm_config
        self._loras = RequestLoras(self.lora_manager, model.core)
        self._translator = Translator(vllm_config, model)
        self._processors = Processors(vllm_config)
        self._requests: dict[str, Request] = {}
        self._features: dict[str, Sequence[Any]] = {}
        self._free_rows = list(range(vllm_config.scheduler_config.max_num_seqs))

    def allocate_caches(self, kv_cache_config: Any) -> None:
        """Binds them, and starts the loop."""
        model = self.model
        layout = self._config.cache_config.get_resolved_kv_cache_layout()
        with LazyZeros():
            self.kv_caches = allocate_kv_cache(kv_cache_config, model.core.context.device, layout)
        self._num_pages = kv_cache_config.num_blocks
        for name, cache in self.kv_caches.items():
            model.caches[name].bind_kv_cache(cache)
        self._groups = []
        for group in kv_cache_config.kv_cache_groups:
            page_size = compat.page_size(group)
            self._groups.append(CacheGroup(model.core.new_plans(group.layer_names, page_size), page_size))
            if model.speculator and model.speculator.followed in group.layer_names:
                model.speculator.allocate(self._num_pages, page_size)
        self.start_loop()
        if connector_of(self._config):
            self.transfers = Transfers(self._config, kv_cache_config, self.kv_caches, model.core)

    def start_loop(self, plain_logprobs: bool = False) -> None:
        """`plain_logprobs` reports the model's own, whatever the engine's options make of them."""
        model_config = self._config.model_config
        mode = "raw_logprobs" if plain_logprobs else model_config.logprobs_mode
        options = SamplerOptions(
            logprobs_of="raw" if mode.startswith("raw") else "final",
            reports_logits=mode.endswith("logits"),
            banned_tokens=() if plain_logprobs else compat.option(model_config, "masked_token_ids") or (),
            processor=self._processors,
        )
        self._loop = DecodeLoop(self.model.core, self._groups, options, self.model.speculator)

    def run_idle_step(self) -> None:
        """A token of padding, which pages the weights in, and lets other DP ranks reach this one's experts."""
        self._loop.step([])
        if self._loop.host_speculates:
            self._loop.propose([])

    @torch.inference_mode()
    def run(self, scheduled: Any, grammar_output: Any = None) -> Any:
        """One step."""
        if self.transfers:
            return self.transfers.around(
                scheduled, notes_of(scheduled).page_checks, lambda: self._step(scheduled, grammar_output)
            )
        return self._step(scheduled, grammar_output)

    def _step(self, scheduled: Any, grammar_output: Any) -> Any:
        self._update(scheduled)
        request_ids = list(scheduled.num_scheduled_tokens)
        if not request_ids:
            return outputs.new_output([])
        masks = dict(grammars.masks_of(scheduled, grammar_output)) if grammar_output else {}
        drafts = scheduled.scheduled_spec_decode_tokens
        notes = notes_of(scheduled)
        work = [
            Work(self._requests[one], num_tokens, drafts.get(one, ()), masks.get(one), notes.grammars.get(one))
            for one, num_tokens in scheduled.num_scheduled_tokens.items()
        ]
        if self.pooling:
            return self._pool(self.pooling, request_ids, work)

        outcomes = dict(zip(request_ids, self._loop.step(work, notes.may_burst), strict=True))
        if self._loop.host_speculates:
            wanting = [request_id for request_id, outcome in outcomes.items() if outcome.tokens]
            self.drafts = DraftTokenIds(wanting, self._loop.propose([self._requests[one] for one in wanting]))
        output = outputs.generated(outcomes)
        for request_id, outcome in outcomes.items():
            if request_id in self._loras.failures:
                output.causes[request_id] = self._loras.failures[request_id]
            elif outcome.fault:
                output.causes[request_id] = explain(self.model.core, outcome.fault)
        return output

    def _pool(self, pooling: PoolingRequests, request_ids: list[str], work: Sequence[Work]) -> Any:
        core = self.model.core
        hidden = forward(core, self._groups, work).hidden
        if core.context.task == "token_classify" and core.classifier:
            with core.using_loras([LoraRun(one.request.lora, one.num_tokens) for one in work]):
                hidden = core.classifier(hidden.float())
        with core.using_loras(one_row_each([one.request.lora for one in work])):
            results = pooling.pool(hidden, request_ids, work) if core.context.groups.is_last_stage else None
        return outputs.new_output(request_ids, pooler_output=results)

    def _update(self, scheduled: Any) -> None:
        # Sorted, so that all ranks free the same rows in the same order.
        for request_id in sorted({*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())}):
            self._remove(request_id)
        if self.pooling:
            self.pooling.late_interaction.on_requests_finished(scheduled.finished_req_ids)
        notes = notes_of(scheduled)
        self._loras.begin_step(notes.lora_digests)
        for new in scheduled.scheduled_new_reqs:
            self._remove(new.req_id)  # the next piece of a streamed prompt comes as a new request
            self._add(new)
            if new.req_id in notes.scopes:
                self._requests[new.req_id].scope = notes.scopes[new.req_id]
        running = scheduled.scheduled_cached_reqs
        for index, request_id in enumerate(running.req_ids):
            request = self._requests[request_id]
            request.num_computed = running.num_computed_tokens[index]
            if running.new_token_ids:  # under PP, where only the last stage has chosen them
                request.put(request.num_computed, running.new_token_ids[index])
            for pages, new_pages in zip(request.pages, running.new_block_ids[index] or (), strict=False):
                assert isinstance(pages, list)
                pages += new_pages
        if scheduled.kv_cache_block_copies:
            copy_kv_cache_blocks_inplace(self.kv_caches.values(), self._num_pages, scheduled.kv_cache_block_copies)
        self._update_images(scheduled)

    def _add(self, new: Any) -> None:
        request = self._requests[new.req_id] = self._translator.request(new, self._free_rows.pop())
        if new.lora_request:
            request.lora = self._loras.lora_of(new.req_id, new.lora_request)
        if new.mm_features and self.model.core.vision_encoder:
            self._features[new.req_id] = new.mm_features
        if self.pooling:
            self.pooling.add(new.req_id, new.pooling_params)
        else:
            self._processors.add(request, new.sampling_params)

    def _remove(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            self._free_rows.append(request.row)
            self._features.pop(request_id, None)
            self._loras.failures.pop(request_id, None)
            if self.pooling:
                self.pooling.remove(request_id)

    def _update_images(self, scheduled: Any) -> None:
        for identifier in scheduled.free_encoder_mm_hashes:
            self.encoded_images.pop(identifier, None)
        for request_id, features in self._features.items():
            for index in scheduled.scheduled_encoder_inputs.get(request_id, ()):
                feature = features[index]
                ((*_, inputs),) = group_and_batch_mm_kwargs([(feature.modality, feature.data)])
                (self.encoded_images[feature.identifier],) = self.model.embed_multimodal(**inputs)
        for request_id, features in self._features.items():
            for image, feature in zip(self._requests[request_id].images, features, strict=True):
                image.embeddings = self.encoded_images.get(feature.identifier)
