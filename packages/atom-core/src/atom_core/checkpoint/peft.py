"""Reads a LoRA adapter as PEFT saves it: its config and its header, and none of its weights."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import opened, read_json, unreadable
from atom_core.checkpoint.names import LORA_CONFIG, LORA_WEIGHTS
from atom_core.checkpoint.safetensors import StoredTensor, read_header
from atom_core.errors import CheckpointError, cannot_load
from atom_core.kernels.interface import FLOAT_DTYPES

MERGE = "Merge the adapter into its base model with PEFT's merge_and_unload, and serve the result."

# Each group but the first is a field of `StoredLayer`, or else a second copy that PEFT saves and does not read.
_TENSOR = regex.compile(
    r"""(?:base_model\.model\.)?(?P<module>.+?)\.(?:
        (?P<lora_a> lora_A(?:\.\w+)?\.weight | lora_embedding_A(?:\.\w+)? )
      | (?P<lora_b> lora_B(?:\.\w+)?\.weight | lora_embedding_B(?:\.\w+)? )
      | (?P<magnitudes> lora_magnitude_vector(?:\.\w+){0,2} )
      | (?P<token_rows> token_adapter\.trainable_tokens_delta )
      | (?P<weight> (?:token_adapter\.)?base_layer\.weight | weight )
      | (?P<bias> bias )
      | (?P<copy> (?:original_module|modules_to_save)\.weight )
    )""",
    regex.VERBOSE,
)
_FILES = (LORA_CONFIG, LORA_WEIGHTS)
_PATTERN_SECONDS = 1
_TOKEN_IDS = "trainable_token_indices"
# Keys that change the arithmetic, and the values at which ATOM follows it.
_SUPPORTED: Mapping[str, Sequence[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "lora_bias": [False],
    "use_qalora": [False],
    "use_bdlora": [False],
    "arrow_config": [{}],
    "kasa_config": [],
    "layer_replication": [[]],
    "alora_invocation_tokens": [[]],
    # The others, such as PiSSA, also change the base model's weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "nora", "mica"],
}


@dataclass(frozen=True)
class StoredLayer:
    """One layer's part of an adapter. Only the factors' shapes have been checked, and only against each other."""

    name: str
    """In transformers' model."""
    lora_a: StoredTensor | None = None
    """[rank, in_features]. For embeddings, the inputs are the vocabulary."""
    lora_b: StoredTensor | None = None
    """[out_features, rank]"""
    magnitudes: StoredTensor | None = None
    """DoRA's [out_features] (Liu et al., 2024)."""
    weight: StoredTensor | None = None
    bias: StoredTensor | None = None
    """These two take the place of the layer's own."""
    token_rows: StoredTensor | None = None
    """[tokens, hidden_size], which take the place of the rows `token_ids`."""
    token_ids: Sequence[int] = ()

    @property
    def has_base_weight(self) -> bool:
        """Whether `weight` is the base model's own parameter as training left it, and so any tied one too."""
        return self.weight is not None and self.weight.name.endswith(".base_layer.weight")

    @property
    def has_only_factors(self) -> bool:
        return self == StoredLayer(self.name, self.lora_a, self.lora_b)


@dataclass(frozen=True)
class StoredLora:
    """An adapter, before it has met a model."""

    config: Config
    layers: Sequence[StoredLayer]

    def scale_of(self, name: str, rank: float) -> float:
        """For the module or the parameter of this name. Raises unless the config gives it this rank."""
        config = self.config
        if any(f".{name}.weight".endswith(f".{target}") for target in config.texts("target_parameters", [])):
            name = f"{name}.weight"
        ranks, rank_key = _setting_of(config, name, "rank_pattern", "r")
        alphas, alpha_key = _setting_of(config, name, "alpha_pattern", "lora_alpha")
        if rank != ranks.integer(rank_key):
            raise _mismatch(f"the factors of {name:.200} have rank {rank:g}, and not {ranks.integer(rank_key)}")
        divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
        return alphas.number(alpha_key, allow_zero=True) / divisor


def read_lora(folder: Path) -> StoredLora:
    """Raises CheckpointError for any kind of adapter that ATOM does not run."""
    _require_files(folder)
    config = Config(read_json(folder / LORA_CONFIG), file=LORA_CONFIG)
    for key, supported in _SUPPORTED.items():
        if config.has(key) and config.values[key] not in supported:
            raise cannot_load(f"its adapter has {key} = {config.values[key]!r:.80}, which ATOM does not run", MERGE)
    return StoredLora(config, [_layer(config, name, parts) for name, parts in _parts_by_module(folder).items()])


def digest(folder: Path) -> str:
    """Names an adapter by the contents of its files."""
    digests = hashlib.sha256()
    for name in _FILES:
        with opened(folder / name) as (file, _):
            digests.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    return digests.hexdigest()


def file_status(folder: Path) -> object:
    """A value that changes when the files do, and costs far less than their digest."""
    _require_files(folder)
    try:
        statuses = [(folder / name).stat() for name in _FILES]
    except OSError as error:
        raise unreadable(folder, error) from error
    return {(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses}


def _require_files(folder: Path) -> None:
    for name in _FILES:
        if not os.path.exists(folder / name):
            raise cannot_load(f"{folder} has no {name}", "Give a folder that PEFT's save_pretrained wrote.")


def _parts_by_module(folder: Path) -> dict[str, dict[str, StoredTensor]]:
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in read_header(folder / LORA_WEIGHTS).items():
        if not (found := _TENSOR.fullmatch(name)):
            raise cannot_load(f"its adapter holds {name:.200}, which is no kind of tensor that ATOM adapts", MERGE)
        if tensor.dtype not in FLOAT_DTYPES or not tensor.bytes:
            raise cannot_load(f"{name:.200} is {list(tensor.shape)} of {tensor.dtype}", "Save the adapter as floats.")
        part = str(found.lastgroup)
        if part != "copy" and by_module[found["module"]].setdefault(part, tensor) is not tensor:
            raise cannot_load(f"{folder} holds several adapters for {found['module']:.200}", "Save each apart.")
    if not by_module:
        raise cannot_load(f"{folder / LORA_WEIGHTS} holds no tensors", "Save the adapter again.")
    return by_module


def _layer(config: Config, name: str, parts: Mapping[str, StoredTensor]) -> StoredLayer:
    if parts.keys() & {"lora_a", "lora_b", "magnitudes"}:
        _check_factors(config, name, parts)
    token_ids = _token_ids_of(config, name) if "token_rows" in parts else ()
    return StoredLayer(name, **parts, token_ids=token_ids)


def _check_factors(config: Config, name: str, parts: Mapping[str, StoredTensor]) -> None:
    needed = {"lora_a": "lora_A", "lora_b": "lora_B"}
    if config.flag("use_dora", False):
        needed["magnitudes"] = "lora_magnitude_vector"
    elif "magnitudes" in parts:
        raise _mismatch(f"{name:.200} has DoRA's magnitudes, and use_dora is off")
    for part, stored_name in needed.items():
        if part not in parts:
            raise cannot_load(f"its adapter lacks {stored_name} of {name:.200}", "Save the adapter again.")
    a_shape = list(parts["lora_a"].shape)
    b_shape = list(parts["lora_b"].shape)
    if len(a_shape) != 2 or b_shape[1:] != a_shape[:1]:
        raise _mismatch(f"the factors of {name:.200} are {a_shape} and {b_shape}, and no matrices of one rank")


def _token_ids_of(config: Config, module: str) -> list[int]:
    """One list is for the embeddings and all that is tied to them. So is the only one of a dict."""
    token_ids = config.values.get(_TOKEN_IDS)
    if isinstance(token_ids, dict):
        own = [ids for key, ids in token_ids.items() if module.endswith(key)] or list(token_ids.values())
        token_ids = own[0] if own else None
    if not (isinstance(token_ids, list) and all(type(one) is int and one >= 0 for one in token_ids)):
        raise config.invalid(_TOKEN_IDS, f"must list the tokens that {module:.200} has trained")
    if len(set(token_ids)) < len(token_ids):
        raise config.invalid(_TOKEN_IDS, "must list each token once")
    return token_ids


def _mismatch(cause: str) -> CheckpointError:
    return cannot_load(cause, f"Check that {LORA_CONFIG} and the weights come from the same adapter.")


def _setting_of(config: Config, module: str, patterns_key: str, default_key: str) -> tuple[Config, str]:
    """Where a module's value is: under the first pattern that matches the end of its name, or else at the top."""
    patterns = config.section(patterns_key)
    for pattern in patterns.values:
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=_PATTERN_SECONDS):
                return patterns, pattern
        except (regex.error, TimeoutError) as error:
            raise patterns.invalid(pattern, f"that key does not work as a pattern ({error})") from error
    return config, default_key
