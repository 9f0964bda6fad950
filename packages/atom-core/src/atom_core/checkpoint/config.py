"""Typed access to config.json."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_core.checkpoint import files, limits
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG, INDEX, SINGLE_FILE
from atom_core.errors import CheckpointError, cannot_load

FORMAT_KEYS = ("quantization_config", "compression_config", "quantization")
"""Where a config declares its weight format."""

_REMEDY = "Correct that key if it is a mistake, or use another checkpoint."


class Config:
    """A key that is absent or null takes the caller's default. Without one, or with a wrong type, it is an error."""

    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", used_keys: set[str] | None = None, *, file: str = CONFIG
    ) -> None:
        self.values = values
        self.used_keys = set() if used_keys is None else used_keys
        """The keys that were asked for, here or in any config made from this one."""
        self._prefix = prefix
        self._file = file

    @classmethod
    def read(cls, folder: Path) -> "Config":
        """config.json, with the weight format that a file beside it may declare."""
        files.refuse_lora(folder)
        if not (folder / CONFIG).exists():
            raise files.no_config(folder)
        config = cls(read_json(folder / CONFIG))
        if config.text("transformers_weights", SINGLE_FILE) not in (SINGLE_FILE, INDEX):
            raise config.invalid("transformers_weights", f"ATOM reads only {SINGLE_FILE}, or {INDEX}")
        if not config.format_section.values and (declared := _format_beside(folder)):
            return cls({**config.values, "quantization_config": declared})
        return config

    @property
    def format_section(self) -> "Config":
        """The section that declares the weight format. It is empty if there is none."""
        sections = (parent.section(key) for parent in (self, self.section("text_config")) for key in FORMAT_KEYS)
        return next((section for section in sections if section.values), Config({}))

    @property
    def language_model(self) -> "Config":
        """The section that describes the decoder, which is the whole config unless the model has several parts."""
        text = self.section("text_config")
        return text if text.has("hidden_size") else self

    @property
    def architectures(self) -> list[str]:
        return self.texts("architectures", [])

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fills absent keys only: a family may default to a window that an explicit null turns off."""
        return self.replaced(ChainMap(self.values, defaults))  # type: ignore[arg-type]

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return self.replaced(ChainMap(values, self.values))  # type: ignore[arg-type]

    def replaced(self, values: Mapping[str, Any]) -> "Config":
        """A config of these values alone, whose use counts as this one's."""
        return Config(values, self._prefix, self.used_keys, file=self._file)

    def require(self, supported: Mapping[str, Sequence[Any]]) -> None:
        """Refuses each of these keys that is given any value but its listed ones."""
        for key, choices in supported.items():
            self.used_keys.add(key)
            if self.has(key) and self.values[key] not in choices:
                only = " or ".join(repr(choice) for choice in choices if choice != {}) or "its absence"
                raise self.invalid(key, f"ATOM supports only {only} for this architecture")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def first_of(self, *spellings: str) -> str:
        """The first of these keys that is present, or else the last."""
        return next(filter(self.has, spellings), spellings[-1])

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        most = limits.BY_KEY.get(key, limits.ANY_INTEGER)

        def accepts(value: Any) -> bool:
            return _is_number(value) and value == int(value) and minimum <= value <= most

        return int(self._get(key, default, accepts, f"a whole number of at least {minimum} and at most {most}"))

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        def accepts(value: Any) -> bool:
            return _is_number(value) and (value > 0 or (allow_zero and value == 0))

        return float(self._get(key, default, accepts, "a positive number"))

    def negative_number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, lambda value: _is_number(value) and value < 0, "a negative number"))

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
            return _is_short_list(value) and all(type(item) is int and 0 <= item < 2**31 for item in value)

        return list(self._get(key, default, accepts, f"a list of at most {limits.LAYERS} whole numbers"))

    def numbers(self, key: str, count: int) -> list[float]:
        def accepts(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(_is_number(one) and one > 0 for one in value)

        return list(self._get(key, None, accepts, f"a list of {count} positive numbers"))

    def per_layer(self, key: str, layer: int, choices: Sequence[str], default: str) -> str:
        if not self.has(key):
            return default
        kinds = self._get(key, None, _is_short_list, f"a list of at most {limits.LAYERS} kinds of layer")
        if len(kinds) <= layer or kinds[layer] not in choices:
            raise self.invalid(key, f"each layer must be {' or '.join(choices)}")
        return str(kinds[layer])

    def layer_flag(self, key: str, layer: int, default: bool) -> bool:
        """From a list of a 0 or a 1 for each layer. An empty list counts as none."""
        flags = self.integers(key, [])
        if flags and len(flags) <= layer:
            raise self.invalid(key, "must have a 0 or a 1 for each layer")
        return bool(flags[layer]) if flags else default

    def section(self, key: str) -> "Config":
        values = self._get(key, {}, lambda value: isinstance(value, dict), "an object")
        return Config(values, f"{self._prefix}{key}.", self.used_keys, file=self._file)

    def sections(self, key: str, count: int) -> list["Config"]:
        def accepts(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(isinstance(one, dict) for one in value)

        return [
            Config(values, f"{self._prefix}{key}[{index}].", self.used_keys, file=self._file)
            for index, values in enumerate(self._get(key, None, accepts, f"a list of {count} objects"))
        ]

    def where(self, key: str) -> str:
        """The key and its file, for a message."""
        return f"{self._prefix}{key} in {self._file}"

    def invalid(self, key: str, reason: str) -> CheckpointError:
        value = self.values.get(key)
        return cannot_load(f"in {self._file}, {self._prefix}{key} is {value!r:.200}, but {reason}", _REMEDY)

    def _get(self, key: str, default: Any, accepts: Callable[[Any], bool], expected: str) -> Any:
        self.used_keys.add(key)
        if not self.has(key):
            if default is None:
                raise cannot_load(f"{self._file} lacks {self._prefix}{key}", "Add it, or download the file again.")
            return default
        if not accepts(self.values[key]):
            raise self.invalid(key, f"must be {expected}")
        return self.values[key]


def _format_beside(folder: Path) -> dict[str, Any] | None:
    for file, name in files.FORMAT_FILES.items():
        if (folder / file).exists() and (declared := read_json(folder / file)):
            return {"quant_method": name} | declared
    return None


def _is_short_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) <= limits.LAYERS


def _is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (type(value) is float and math.isfinite(value))
