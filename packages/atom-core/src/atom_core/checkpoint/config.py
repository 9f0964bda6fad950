"""Typed access to config.json."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_core.checkpoint.files import CONFIG, INDEX, SINGLE_FILE, read_json
from atom_core.errors import CheckpointError

# Far above any released model, and low enough that building one is quick. The first pattern in a key applies.
_LIMITS = {
    "hidden_layers|predict_layers|mtp_layers|^depth|iters|hc_mult|kernel_dim": 1024,
    "experts|heads|group$|groups$|patch_size|merge_size|channels|pos_emb": 8192,
    "_dim$|rank|topk": 1 << 16,
    "_size$": 1 << 24,
    "": 2**31 - 1,
}


class Config:
    """A key that is absent or null takes the caller's default. Without one, or with a wrong type, it is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self._prefix = prefix

    @classmethod
    def read(cls, folder: Path) -> "Config":
        if not (folder / CONFIG).exists() and any(folder.glob("*.gguf")):
            raise CheckpointError(
                f"{folder} has no {CONFIG}, and ATOM does not read GGUF. Use the original safetensors."
            )
        config = cls(read_json(folder / CONFIG))
        if config.text("transformers_weights", SINGLE_FILE) not in (SINGLE_FILE, INDEX):
            raise config.invalid("transformers_weights", f"ATOM reads only {SINGLE_FILE}, or {INDEX}")
        return config

    @property
    def architectures(self) -> list[str]:
        return self.texts("architectures", [])

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fills absent keys only: a family may default to a window that an explicit null turns off."""
        return Config({**defaults, **self.values}, self._prefix)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def first_of(self, *spellings: str) -> str:
        """The first of these keys that is present, or else the last."""
        return next(filter(self.has, spellings), spellings[-1])

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        most = next(limit for pattern, limit in _LIMITS.items() if re.search(pattern, key))

        def accepts(value: Any) -> bool:
            return _is_number(value) and value == int(value) and minimum <= value <= most

        return int(self._get(key, default, accepts, f"a whole number of at least {minimum} and at most {most}"))

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        def accepts(value: Any) -> bool:
            return _is_number(value) and (value > 0 or (allow_zero and value == 0))

        return float(self._get(key, default, accepts, "a positive number"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, lambda value: value in (True, False), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, lambda value: isinstance(value, str), "a string"))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        def accepts(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, str) for item in value)

        return list(self._get(key, default, accepts, "a list of strings"))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        def accepts(value: Any) -> bool:
            return isinstance(value, list | tuple) and all(type(item) is int and 0 <= item < 2**31 for item in value)

        return list(self._get(key, default, accepts, "a list of whole numbers"))

    def per_layer(self, key: str, layer: int, choices: Sequence[str], default: str) -> str:
        if not self.has(key):
            return default
        if len(kinds := self.texts(key)) <= layer or kinds[layer] not in choices:
            raise self.invalid(key, f"each layer must be {' or '.join(choices)}")
        return kinds[layer]

    def section(self, key: str) -> "Config":
        return Config(self._get(key, {}, lambda value: isinstance(value, dict), "an object"), f"{self._prefix}{key}.")

    def invalid(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{CONFIG}: {self._prefix}{key} is {self.values.get(key)!r}, but {reason}.")

    def _get(self, key: str, default: Any, accepts: Callable[[Any], bool], expected: str) -> Any:
        if not self.has(key):
            if default is None:
                raise CheckpointError(f"{CONFIG} lacks {self._prefix}{key}.")
            return default
        if not accepts(self.values[key]):
            raise self.invalid(key, f"must be {expected}")
        return self.values[key]


def _is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (type(value) is float and math.isfinite(value))
