"""LoRA in a worker: the loaded adapters, and the one of each request."""

import functools
from collections import OrderedDict
from typing import Any

from atom_core.errors import CheckpointError, UnsupportedError, cannot_load
from atom_core.models.base.language_model import LanguageModel
from atom_core.models.base.lora import load_lora, spoiled_lora
from atom_core.runtime.lora import Lora
from atom_vllm.log import logger
from atom_vllm.translation import lora_digests


class LoraManager:
    """The loaded adapters. Above its capacity, it drops the unpinned adapter that was used longest ago."""

    def __init__(self, core: LanguageModel, capacity: int) -> None:
        self._core = core
        self._capacity = capacity
        self._loaded: OrderedDict[int, Lora] = OrderedDict()
        self._pinned: set[int] = set()

    def add(self, lora_request: Any) -> bool:
        number = lora_request.lora_int_id
        lora = load_lora(self._core, lora_request.lora_path)
        self._loaded.pop(number, None)
        unpinned = [other for other in self._loaded if other not in self._pinned]
        for other in unpinned[: max(0, len(self._loaded) + 1 - self._capacity)]:
            del self._loaded[other]
        self._loaded[number] = lora
        self._core.release_loras()
        return True

    def remove(self, number: int) -> bool:
        self._pinned.discard(number)
        self._core.release_loras()
        return self._loaded.pop(number, None) is not None

    def pin(self, number: int) -> bool:
        if number in self._loaded:
            self._pinned.add(number)
        return number in self._loaded

    def numbers(self) -> set[int]:
        return set(self._loaded)

    def find(self, digest: str) -> Lora | None:
        """The loaded adapter with these contents, under any number."""
        return next((lora for lora in self._loaded.values() if lora.digest == digest), None)

    def has(self, lora: Lora) -> bool:
        return lora in self._loaded.values()

    def use(self, lora_request: Any, held: Lora | None) -> Lora:
        """The weights that the front process saw. They are loaded unless the request already has them `held`."""
        number = lora_request.lora_int_id
        digest = lora_digests.stamped_digest(lora_request)
        if number in self._loaded and self._loaded[number].digest == digest:
            self._loaded.move_to_end(number)
            return self._loaded[number]
        if held:
            return held
        self.add(lora_request)
        if self._loaded[number].digest != digest:
            raise cannot_load(f"{lora_request.lora_path} changed while the request waited", "Send it again.")
        return self._loaded[number]


class RequestLoras:
    """A request keeps a loaded adapter from its arrival to its end, even if that is dropped or replaced meanwhile."""

    def __init__(self, manager: LoraManager, core: LanguageModel) -> None:
        self._manager = manager
        self._core = core
        self._digests: dict[str, str] = {}
        """Of the unfinished requests that have an adapter."""
        self._held: dict[str, Lora] = {}
        """By request."""
        self.failures: dict[str, str] = {}
        """The cause, for each running request whose adapter could not be loaded."""

    def begin_step(self, digests: dict[str, str]) -> None:
        """`digests` are those of all unfinished requests, by id."""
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

    def lora_of(self, request_id: str, lora_request: Any) -> Lora:
        """This runs within a step, where an error would end the engine. So a lost adapter is one that gives NaN."""
        try:
            lora = self._manager.use(lora_request, self._held.get(request_id))
        except (CheckpointError, UnsupportedError) as error:
            logger.error("A request for the LoRA adapter %s will fail. %s", lora_request.lora_name, error)
            self.failures[request_id] = str(error)
            return self._spoiled
        self._hold(lora_digests.stamped_digest(lora_request), lora)
        return lora

    @functools.cached_property
    def _spoiled(self) -> Lora:
        return spoiled_lora(self._core)

    def _hold(self, digest: str, lora: Lora) -> None:
        self._held |= {request_id: lora for request_id, wanted in self._digests.items() if wanted == digest}
