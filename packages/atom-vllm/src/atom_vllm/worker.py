"""A rank of vLLM's on a CPU."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment, set_custom_all_reduce
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.distributed.utils import get_worker_rank_suffix
from vllm.profiler.wrapper import TorchProfilerWrapper
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from atom_core import machine
from atom_core.checkpoint.sentence_transformers.pooling import Mode, Pooling
from atom_core.errors import UnsupportedError
from atom_core.hosting import exits, host_check, startup
from atom_core.models.base.language_model import LanguageModel
from atom_vllm import compat
from atom_vllm.log import logger
from atom_vllm.runner import AtomRunner
from atom_vllm.translation import checkpoint, ranks
from atom_vllm.translation.attention import AtomBackend
from atom_vllm.translation.loader import AtomLoader

# Each of vLLM's fifteen gloo groups has a thread that wakes every 10 ms, which interrupts the kernels. A lone rank
# uses none of them. Closing a group waits for its thread, so a longer time would slow the exit.
_IDLE_GROUP_SECONDS = 0.04


class AtomWorker(WorkerBase):
    """Starts a rank, sizes its cache from the machine's memory, and answers the calls of vLLM's executor."""

    model_runner: AtomRunner
    _scheduled: Any = None
    _profiler: Any = None

    @exits.relaying()
    def init_device(self) -> None:
        parallel = self.parallel_config
        self.device = torch.device("cpu")
        ranks.claim_share(parallel, self.vllm_config.additional_config, self.rank)
        set_custom_all_reduce(False)
        seconds = parallel.distributed_timeout_seconds
        timeout = None if seconds is None else timedelta(seconds=seconds)
        method = self.distributed_init_method or "env://"
        is_alone = parallel.world_size_across_dp == 1
        with machine.late_timers(_IDLE_GROUP_SECONDS) if is_alone else nullcontext():
            init_distributed_environment(parallel.world_size, self.rank, method, self.local_rank, "gloo", timeout)
            ensure_model_parallel_initialized(
                parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.prefill_context_parallel_size
            )
        set_random_seed(self.model_config.seed)

    @exits.relaying()
    def load_model(self) -> None:
        startup.claim_threads()
        with set_current_vllm_config(self.vllm_config):
            model = AtomLoader(self.load_config).load_model(self.vllm_config, self.model_config)
        self.model_runner = AtomRunner(self.vllm_config, model)

    def get_model(self) -> Any:
        return self.model_runner.model

    @property
    def _core(self) -> LanguageModel:
        core: LanguageModel = self.get_model().core
        return core

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self._core.audio_encoder:
            return ("transcription",)
        pools = self.model_runner.pooling is not None
        return tuple(sorted(self.get_model().pooler.get_supported_tasks())) if pools else ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {name: layer.get_kv_cache_config(self.vllm_config) for name, layer in self.get_model().caches.items()}

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """What older releases call in its place."""
        return {name: layer.get_kv_cache_spec(self.vllm_config) for name, layer in self.get_model().caches.items()}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM would look for a back end of its own if the model has no cache."""
        return [layout.name for layout in AtomBackend.supported_kv_cache_layouts()]

    @exits.relaying()
    def determine_available_memory(self) -> int:
        return startup.cache_bytes(
            self._core,
            longest=self.model_config.max_model_len,
            requests=self.scheduler_config.max_num_seqs,
            page_size=self.cache_config.block_size,
            exact=checkpoint.exact_cache_bytes(self.cache_config),
            fraction=compat.chosen_memory_fraction(self.cache_config),
            speculator=self.get_model().speculator,
        )

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    @exits.relaying()
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        drafts = self.vllm_config.num_speculative_tokens
        state_page = self.cache_config.mamba_block_size
        if state_page and drafts >= state_page:
            raise UnsupportedError(
                f"ATOM needs a block of recurrent state to outlast {drafts} draft tokens. "
                "Use a --block-size above that, or fewer drafts."
            )
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.allocate_caches(kv_cache_config)
        if size := max((tensor.size for tensor in kv_cache_config.kv_cache_tensors), default=0):
            startup.announce_cache(logger, size, kv_cache_config.num_blocks, self.cache_config.block_size)

    def get_kv_connector_handshake_metadata(self) -> Any:
        transfers = self.model_runner.transfers
        return transfers and transfers.handshake()

    def synchronize_device(self) -> None:
        """A step has ended when its call returns."""

    def compile_or_warm_up_model(self) -> Any:
        """Nothing is compiled. One step pages the weights in, so that the first request does not wait for the disk."""
        self.execute_dummy_batch()
        context = self._core.context
        if context.task == "generate" and context.groups.is_last_stage:
            self._core.logits(torch.zeros(1, self._core.hidden_size, dtype=context.dtype))
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """A step that samples waits for `sample_tokens`, which brings the masks of its grammars."""
        if self._profiler:
            self._profiler.step()
        if self.model_runner.pooling or not scheduler_output.total_num_scheduled_tokens:
            return self.model_runner.run(scheduler_output)
        self._scheduled = scheduler_output
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        scheduled = self._scheduled
        self._scheduled = None
        return self.model_runner.run(scheduled, grammar_output)

    def take_draft_token_ids(self) -> Any:
        drafts = self.model_runner.drafts
        self.model_runner.drafts = None
        return drafts

    def execute_dummy_batch(self) -> None:
        self.model_runner.run_idle_step()

    probe_forward = execute_dummy_batch

    def reset_encoder_cache(self) -> None:
        self.model_runner.encoded_images.clear()

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if self.model_runner.pooling:
            self.model_runner.pooling.late_interaction.release_queries(query_keys)

    def add_lora(self, lora_request: Any) -> bool:
        return self.model_runner.lora_manager.add(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self.model_runner.lora_manager.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self.model_runner.lora_manager.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self.model_runner.lora_manager.numbers()

    def profile(self, is_start: bool = True, profile_prefix: str | None = None, **limits: Any) -> None:
        config = self.vllm_config.profiler_config
        if config.profiler != "torch":
            raise UnsupportedError("On a CPU, ATOM profiles only with --profiler-config.profiler=torch.")
        if is_start:
            name = "_".join(filter(None, (profile_prefix, get_worker_rank_suffix(global_rank=self.rank))))
            options = {"profiler_kwargs": kwargs} if (kwargs := limits.pop("profiler_kwargs", None)) else {}
            self._profiler = self._profiler or TorchProfilerWrapper(config, name, self.local_rank, ["CPU"], **options)
            self._profiler.start(**limits)
        elif self._profiler:
            self._profiler.stop()
            self._profiler = None

    def shutdown(self) -> None:
        """An engine in the caller's process leaves its model and caches to be freed."""
        gc.unfreeze()
        ensure_kv_transfer_shutdown()
        if self._profiler:
            self._profiler.shutdown()
        self.compilation_config.static_forward_context.clear()
        self.model_runner = None  # type: ignore[assignment]

    def report_plain_logprobs(self, plain: bool) -> None:
        """For the check at start."""
        self.model_runner.start_loop(plain)

    def find_fault(self, probes: Sequence[host_check.Probe], answers: Sequence[host_check.Answer]) -> str | None:
        has_own_rules = bool(self.model_config.logits_processors or self._core.transcript_rules)
        return host_check.find_fault(self._core, probes, answers, penalizes_prompt=True, has_own_rules=has_own_rules)

    def find_pooled_fault(self, inputs: list[list[int]], outputs: list[list[float]], mode: Mode) -> str | None:
        pooling = Pooling(mode, per_token=self._core.context.task == "token_classify")
        return host_check.find_pooled_fault(self._core, inputs, outputs, pooling)
