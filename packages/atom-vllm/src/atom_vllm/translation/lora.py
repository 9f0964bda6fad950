"""LoRA in a worker: the loaded adapters, and the one of each request."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

from vllm.v1.worker.gpu.lora_utils import LoraState

from atom_core.checkpoint import peft
from atom_core.checkpoint.files import locate_lora
from atom_core.errors import CheckpointError, cannot_load
from atom_core.models.base.language_model import LanguageModel
from atom_core.models.base.lora import load_lora, spoiled_lora
from atom_core.runtime.lora import Lora, LoraRun
from atom_vllm.log import logger
from atom_vllm.translation import lora_digests


class _Loaded(NamedTuple):
    digest: str
    lora: Lora


class LoraManager:
    """Replaces vLLM's manager. Above its capacity, it drops the unpinned adapter that was used longest ago."""

    def __init__(self, core: LanguageModel, capacity: int) -> None:
        self._core = core
        self._capacity = capacity
        self._loaded: OrderedDict[int, _Loaded] = OrderedDict()
        self._pinned: set[int] = set()

    def add_adapter(self, lora_request: Any) -> bool:
        number = lora_request.lora_int_id
        folder = locate_lora(lora_request.lora_path)
        digest = peft.digest(folder)
        lora = load_lora(self._core, folder)
        if peft.digest(folder) != digest:
            raise cannot_load(f"{folder} changed while it was loading", "Load it again.")
        self._loaded.pop(number, None)
        unpinned = [other for other in self._loaded if other not in self._pinned]
        for other in unpinned[: max(0, len(self._loaded) + 1 - self._capacity)]:
            del self._loaded[other]
        self._loaded[number] = _Loaded(digest, lora)
        self._core.release_loras()
        return True

    def remove_adapter(self, number: int) -> bool:
        self._pinned.discard(number)
        self._core.release_loras()
        return self._loaded.pop(number, None) is not None

    def pin_adapter(self, number: int) -> bool:
        if number in self._loaded:
            self._pinned.add(number)
        return number in self._loaded

    def list_adapters(self) -> set[int]:
        return set(self._loaded)

    def find(self, digest: str) -> Lora | None:
        """The loaded adapter with these contents, under any number."""
        return next((loaded.lora for loaded in self._loaded.values() if loaded.digest == digest), None)

    def has(self, lora: Lora) -> bool:
        return any(loaded.lora is lora for loaded in self._loaded.values())

    def use(self, lora_request: Any, held: Lora | None) -> Lora:
        """The weights that the front process saw. They are loaded unless the request already has them `held`."""
        number = lora_request.lora_int_id
        digest = lora_digests.stamped_digest(lora_request)
        if number in self._loaded and self._loaded[number].digest == digest:
            self._loaded.move_to_end(number)
            return self._loaded[number].lora
        if held:
            return held
        self.add_adapter(lora_request)
        if self._loaded[number].digest != digest:
            raise cannot_load(f"{lora_request.lora_path} changed while the request waited", "Send it again.")
        return self._loaded[number].lora


class RequestLoras(LoraState):
    """A request keeps a loaded adapter from its arrival to its end, even if that is dropped or replaced meanwhile."""

    def __init__(self, max_num_reqs: int, manager: LoraManager, core: LanguageModel) -> None:
        super().__init__(max_num_reqs)
        self._manager = manager
        self._core = core
        self._digests: dict[str, str] = {}
        """Of the unfinished requests that have an adapter."""
        self._held: dict[str, Lora] = {}
        """By request."""
        self.failures: dict[str, str] = {}
        """The cause, for each running request whose adapter could not be loaded."""

    def begin_step(self, scheduler_output: Any) -> None:
        digests = lora_digests.noted_digests(scheduler_output)
        if digests == self._digests:
            return
        before = set(self._held.values())
        continuing = dict(digests.items() & self._digests.items())
        self._digests = digests
        self._held = {request_id: lora for request_id, lora in self._held.items() if request_id in continuing}
        by_digest = {digests[request_id]: lora for request_id, lora in self._held.items()}
        for digest in set(digests.values()):
            if lora := by_digest.get(digest) or self._manager.find(digest):
                self._hold(digest, lora)
        if any(not self._manager.has(lora) for lora in before.difference(self._held.values())):
            self._core.release_loras()

    def add_request(self, req_id: str, req_index: int, lora_request: Any) -> None:
        """This runs within a step, where an error would end the engine."""
        super().add_request(req_id, req_index, lora_request)
        if lora_request is None:
            return
        try:
            lora = self._manager.use(lora_request, self._held.get(req_id))
            self._hold(lora_digests.stamped_digest(lora_request), lora)
        except CheckpointError as error:
            logger.error("A request for the LoRA adapter %s will fail. %s", lora_request.lora_name, error)
            self.failures[req_id] = str(error)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.failures.pop(req_id, None)

    def runs(self, batch: Any) -> list[LoraRun]:
        loras = [self._spoiled if req_id in self.failures else self._held.get(req_id) for req_id in batch.req_ids]
        return list(map(LoraRun, loras, batch.num_scheduled_tokens.tolist()))

    @functools.cached_property
    def _spoiled(self) -> Lora:
        return spoiled_lora(self._core)

    def _hold(self, digest: str, lora: Lora) -> None:
        self._held |= {request_id: lora for request_id, wanted in self._digests.items() if wanted == digest}
