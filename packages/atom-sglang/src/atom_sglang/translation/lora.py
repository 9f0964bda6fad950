"""Replaces SGLang's manager of LoRA adapters. An adapter stays in memory until it is unloaded."""

from typing import Any

from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from atom_core.errors import CheckpointError, UnsupportedError
from atom_core.models.base.lora import load_lora, spoiled_lora
from atom_core.runtime.lora import Lora, LoraRun
from atom_sglang.translation.attention import query_lengths
from atom_sglang.translation.model import AtomModel


class LoraManager:
    """Its public names are those that SGLang uses. Any number of adapters may share a batch."""

    attn_dp_enabled = False
    memory_pool = None
    num_pinned_loras = 0
    supports_prefill_cuda_graph = False

    def __init__(self, model: AtomModel, first_refs: list[Any]) -> None:
        self._model = model
        self._loras: dict[str | None, Lora | None] = {None: None}
        self.lora_refs: dict[str, Any] = {}
        for lora_ref in first_refs:
            self._load(lora_ref)

    def load_lora_adapter(self, lora_ref: Any) -> Any:
        if any(loaded.lora_name == lora_ref.lora_name for loaded in self.lora_refs.values()):
            # SGLang looks for the words "already loaded" when two requests reload the same adapter.
            return self._result(f"ATOM has already loaded an adapter called {lora_ref.lora_name}. Unload that first.")
        try:
            self._load(lora_ref)
        except (CheckpointError, UnsupportedError) as error:
            return self._result(str(error))
        return self._result()

    def unload_lora_adapter(self, lora_ref: Any) -> Any:
        if self.lora_refs.pop(lora_ref.lora_id, None) is None:
            return self._result(f"ATOM has no adapter called {lora_ref.lora_name}.")
        del self._loras[lora_ref.lora_id]
        self._model.core.release_loras()
        return self._result()

    def prepare_lora_batch(self, forward_batch: ForwardBatch) -> None:
        runs = zip(forward_batch.lora_ids, query_lengths(forward_batch), strict=False)
        self._model.lora_runs = [LoraRun(self.lora_of(lora_id), count) for lora_id, count in runs]

    def reset_lora_batch(self) -> None:
        self._model.lora_runs = []

    def validate_lora_batch(self, lora_ids: set[str | None]) -> bool:
        return True

    def fetch_new_loras(self, *args: Any, **kwargs: Any) -> None:
        """There is no device to fetch them to."""

    def lora_of(self, lora_id: str | None) -> Lora | None:
        """An aborted request may run one more step after its adapter has gone."""
        return self._loras[lora_id] if lora_id in self._loras else spoiled_lora(self._model.core)

    def _load(self, lora_ref: Any) -> None:
        self._loras[lora_ref.lora_id] = load_lora(self._model.core, lora_ref.lora_path)
        self.lora_refs[lora_ref.lora_id] = lora_ref

    def _result(self, error: str = "") -> Any:
        loaded = {lora_ref.lora_name: lora_ref.lora_path for lora_ref in self.lora_refs.values()}
        return LoRAUpdateOutput(success=not error, error_message=error, loaded_adapters=loaded)


def attach(original: Any, runner: Any) -> None:
    """Wraps the making of SGLang's own manager."""
    from sglang.srt.runtime_context import get_lora

    runner.lora_manager = LoraManager(runner.model, get_lora().lora_paths or [])
