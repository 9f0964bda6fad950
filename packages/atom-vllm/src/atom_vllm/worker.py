"""vLLM's worker and its stock model runner, on a CPU."""

from atom_vllm import patches

# Before the imports below, which capture some of what is patched.
patches.apply_to_worker()

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

import atom_vllm.installation  # noqa: F401
from atom_core.checkpoint.sentence_transformers.pooling import Mode, Pooling
from atom_core.errors import UnsupportedError
from atom_core.hosting import exits, host_check, startup
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.images import image_spans
from atom_vllm import compat
from atom_vllm.log import logger
from atom_vllm.translation import checkpoint, long_context, ranks
from atom_vllm.translation.attention import AtomBackend
from atom_vllm.translation.draft_loop import Drafts, Proposer
from atom_vllm.translation.lora import LoraManager, RequestLoras


class AtomRunner(GPUModelRunner):
    """vLLM's V2 model runner, with ATOM's proposers and LoRA."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self._images: dict[str, list[range]] = {}
        """The positions of each request's images. Later pipeline stages have no other record of them."""
        if self.speculative_config:
            self.speculator = Proposer(self)
            self.draft_tokens_handler = Drafts()

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.model.speculator:
            self.model.speculator.begin_step()
        batch = super().prepare_inputs(*args, **kwargs)
        if batch.num_draft_tokens:
            has_drafts = torch.from_numpy(batch.num_draft_tokens_per_req > 0)
            for layer in self.model.caches.values():
                layer.builder.has_drafts = has_drafts
        if self.model.core.images_see_ahead and self._images:
            spans = self._image_spans(batch)
            for layer in self.model.caches.values():
                layer.builder.image_spans = spans
        if self.lora_config:
            self.model.lora_runs = self.lora_state.runs(batch)
        self.model.rope_runs = long_context.rope_runs(self.model.core, self.req_states, batch)
        return batch

    def add_requests(self, scheduler_output: Any) -> None:
        if self.lora_config:
            self.lora_state.begin_step(scheduler_output)
        super().add_requests(scheduler_output)
        for request_id in scheduler_output.finished_req_ids:
            self._images.pop(request_id, None)
        for request in scheduler_output.scheduled_new_reqs:
            places = (image.mm_position for image in request.mm_features)
            if images := [range(first, last + 1) for place in places for first, last in place.extract_embeds_range()]:
                self._images[request.req_id] = images

    def _image_spans(self, batch: Any) -> torch.Tensor | None:
        starts = self.req_states.num_computed_tokens.gpu[batch.idx_mapping].tolist()
        images = [self._images.get(request_id, ()) for request_id in batch.req_ids]
        return image_spans(starts, batch.num_scheduled_tokens.tolist(), images)

    def load_lora_model(self, model: Any, vllm_config: Any, device: torch.device) -> Any:
        self.lora_manager = LoraManager(model.core, self.lora_config.max_cpu_loras)
        self.lora_state = RequestLoras(self.max_num_reqs, self.lora_manager, model.core)
        return model

    def maybe_dummy_run_with_lora(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
        """LoRA adapters need no warming up."""
        self.model.lora_runs = ()
        return contextlib.nullcontext()

    def _set_active_loras(self, *args: Any, **kwargs: Any) -> None:
        """`prepare_inputs` has named them."""

    def _init_kv_zero_meta(self) -> None:
        """vLLM clears each new page for kernels that read past a request's end. The core's never do."""
        self.kv_block_zeroer = SimpleNamespace(zero_block_ids=lambda pages: None)


class AtomWorker(Worker):
    """Starts a rank on the CPU, and sizes its cache from the machine's memory."""

    @exits.relaying()
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        ranks.claim_share(self.parallel_config, self.vllm_config.additional_config, self.rank)
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = AtomRunner(self.vllm_config, self.device)

    @property
    def _core(self) -> LanguageModel:
        core: LanguageModel = self.model_runner.get_model().core
        return core

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM would look for a back end of its own if the model has no cache."""
        return [layout.name for layout in AtomBackend.supported_kv_cache_layouts()]

    @exits.relaying()
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)

    @exits.relaying()
    def determine_available_memory(self) -> int:
        return startup.cache_bytes(
            self._core,
            longest=self.model_config.max_model_len,
            requests=self.scheduler_config.max_num_seqs,
            page_size=self.cache_config.block_size,
            exact=checkpoint.exact_cache_bytes(self.cache_config),
            fraction=compat.chosen_memory_fraction(self.cache_config),
            speculator=self.model_runner.get_model().speculator,
        )

    @exits.relaying()
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        startup.claim_threads()
        drafts = self.vllm_config.num_speculative_tokens
        state_page = self.cache_config.mamba_block_size
        if state_page and drafts >= state_page:
            raise UnsupportedError(
                f"ATOM needs a block of recurrent state to outlast {drafts} draft tokens. "
                "Use a --block-size above that, or fewer drafts."
            )
        super().initialize_from_config(kv_cache_config)
        if size := max((tensor.size for tensor in kv_cache_config.kv_cache_tensors), default=0):
            startup.announce_cache(logger, size, kv_cache_config.num_blocks, self.cache_config.block_size)

    def compile_or_warm_up_model(self) -> Any:
        """Nothing is compiled. One step pages the weights in, so that the first request does not wait for the disk."""
        _, hidden = self.model_runner._dummy_run(1)
        if hidden is not None and self._core.context.task == "generate":
            self.model_runner.get_model().compute_logits(hidden)
        set_random_seed(self.model_config.seed)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def report_plain_logprobs(self, plain: bool) -> None:
        """For the check at start, which needs the model's own logprobs, whatever the engine's options make of them."""
        runner = self.model_runner
        if plain:
            self._masked_token_ids = getattr(runner, "masked_token_ids", None)
        runner.masked_token_ids = None if plain else self._masked_token_ids
        if runner.is_last_pp_rank:
            mode = "raw_logprobs" if plain else self.model_config.logprobs_mode
            runner.sampler.logprobs_mode = runner.prompt_logprobs_worker.logprobs_mode = mode

    def find_fault(self, probes: Sequence[host_check.Probe], answers: Sequence[host_check.Answer]) -> str | None:
        has_own_rules = bool(self.model_config.logits_processors)
        return host_check.find_fault(self._core, probes, answers, penalizes_prompt=True, has_own_rules=has_own_rules)

    def find_pooled_fault(self, inputs: list[list[int]], outputs: list[list[float]], mode: Mode) -> str | None:
        return host_check.find_pooled_fault(self._core, inputs, outputs, Pooling(mode))

    def list_loras(self) -> set[int]:
        numbers: set[int] = super().list_loras() if self.lora_config else set()
        return numbers

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
