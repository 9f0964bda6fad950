"""LoRA in a worker: the loaded adapters, and the one of each running request."""

from collections import OrderedDict
from typing import Any, NamedTuple

from vllm.v1.worker.gpu.lora_utils import LoraState

from atom_core.checkpoint import peft
from atom_core.checkpoint.files import locate_adapter
from atom_core.errors import CheckpointError, cannot_load
from atom_core.layers.adapters import load_adapter, spoiled_adapter
from atom_core.layers.language_model import LanguageModel
from atom_core.runtime.adapter import Adapter, AdapterRun
from atom_vllm import lora
from atom_vllm.log import logger


class _Loaded(NamedTuple):
    digest: str
    adapter: Adapter


class AdapterManager:
    """Stands in for vLLM's manager. Above its capacity, it drops the unpinned adapter that was used longest ago."""

    def __init__(self, core: LanguageModel, capacity: int) -> None:
        self._core = core
        self._capacity = capacity
        self._loaded: OrderedDict[int, _Loaded] = OrderedDict()
        self._pinned: set[int] = set()

    def add_adapter(self, lora_request: Any) -> bool:
        number = lora_request.lora_int_id
        folder = locate_adapter(lora_request.lora_path)
        digest = peft.digest(folder)
        adapter = load_adapter(self._core, folder)
        if peft.digest(folder) != digest:
            raise cannot_load(f"{folder} changed while it was loading", "Load it again.")
        self._loaded.pop(number, None)
        unpinned = [other for other in self._loaded if other not in self._pinned]
        for other in unpinned[: max(0, len(self._loaded) + 1 - self._capacity)]:
            del self._loaded[other]
        self._loaded[number] = _Loaded(digest, adapter)
        self._core.release_adapters()
        return True

    def remove_adapter(self, number: int) -> bool:
        self._pinned.discard(number)
        self._core.release_adapters()
        return self._loaded.pop(number, None) is not None

    def pin_adapter(self, number: int) -> bool:
        if number in self._loaded:
            self._pinned.add(number)
        return number in self._loaded

    def list_adapters(self) -> set[int]:
        return set(self._loaded)

    def adapter_of(self, lora_request: Any) -> Adapter:
        """The weights that the front process saw. This runs within a step, where an error would end the engine."""
        number = lora_request.lora_int_id
        digest = lora.stamped_digest(lora_request)
        try:
            if number not in self._loaded or self._loaded[number].digest != digest:
                self.add_adapter(lora_request)
            if self._loaded[number].digest != digest:
                raise cannot_load(f"{lora_request.lora_path} changed while a request waited", "Send that again.")
        except CheckpointError as error:
            logger.error("A request for the adapter %s will fail. %s", lora_request.lora_name, error)
            return spoiled_adapter(self._core)
        self._loaded.move_to_end(number)
        return self._loaded[number].adapter


class RequestAdapters(LoraState):
    """A request keeps its adapter for as long as it runs, even if that is dropped or replaced."""

    def __init__(self, max_num_reqs: int, manager: AdapterManager) -> None:
        super().__init__(max_num_reqs)
        self._manager = manager
        self._adapters: dict[str, Adapter] = {}

    def add_request(self, req_id: str, req_index: int, lora_request: Any) -> None:
        super().add_request(req_id, req_index, lora_request)
        if lora_request is not None:
            self._adapters[req_id] = self._manager.adapter_of(lora_request)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._adapters.pop(req_id, None)

    def runs(self, batch: Any) -> list[AdapterRun]:
        counts = batch.num_scheduled_tokens.tolist()
        return [AdapterRun(self._adapters.get(req_id), n) for req_id, n in zip(batch.req_ids, counts, strict=True)]
