"""Reads a LoRA adapter as PEFT saves it: its config and its header, and none of its weights."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import opened, read_json, unreadable
from atom_core.checkpoint.names import LORA_CONFIG, LORA_WEIGHTS
from atom_core.checkpoint.safetensors import StoredTensor, read_header
from atom_core.errors import cannot_load
from atom_core.kernels.interface import FLOAT_DTYPES

MERGE = "Merge the adapter into its base model with PEFT's merge_and_unload, and serve the result."

_FACTOR = regex.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])(?:\.\w+)?\.weight")
_FILES = (LORA_CONFIG, LORA_WEIGHTS)
_PATTERN_SECONDS = 1
# Keys that change the arithmetic, and the values at which they do not.
_PLAIN_LORA: Mapping[str, Sequence[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "lora_bias": [False],
    "use_dora": [False],
    "use_qalora": [False],
    "use_bdlora": [False],
    "arrow_config": [{}],
    "layer_replication": [[]],
    "target_parameters": [[]],
    "trainable_token_indices": [[]],
    "alora_invocation_tokens": [[]],
    # The others, such as PiSSA, also change the base model's weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


class StoredFactors(NamedTuple):
    """One layer's part of an adapter."""

    lora_a: StoredTensor
    """[rank, in_features]"""
    lora_b: StoredTensor
    """[out_features, rank]"""
    scale: float


def read_lora(folder: Path) -> dict[str, StoredFactors]:
    """By the name of each layer in transformers' model."""
    _require_files(folder)
    config = Config(read_json(folder / LORA_CONFIG), file=LORA_CONFIG)
    for key, plain in _PLAIN_LORA.items():
        if config.has(key) and config.values[key] not in plain:
            raise cannot_load(f"its adapter has {key} = {config.values[key]!r:.80}, and ATOM runs plain LoRA", MERGE)
    return {module: _paired(config, module, factors) for module, factors in _factors_by_module(folder).items()}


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


def _factors_by_module(folder: Path) -> dict[str, dict[str, StoredTensor]]:
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in read_header(folder / LORA_WEIGHTS).items():
        if not (parts := _FACTOR.fullmatch(name)):
            raise cannot_load(f"its adapter holds {name:.200}, which is no factor of a linear layer", MERGE)
        if by_module[parts["module"]].setdefault(parts["factor"], tensor) is not tensor:
            raise cannot_load(f"{folder} holds several adapters for {parts['module']:.200}", "Save each apart.")
    if not by_module:
        raise cannot_load(f"{folder / LORA_WEIGHTS} holds no tensors", "Save the adapter again.")
    return by_module


def _paired(config: Config, module: str, factors: Mapping[str, StoredTensor]) -> StoredFactors:
    if missing := {"A", "B"} - factors.keys():
        raise cannot_load(f"its adapter lacks lora_{min(missing)} of {module:.200}", "Save the adapter again.")
    ranks, rank_key = _setting_of(config, module, "rank_pattern", "r")
    alphas, alpha_key = _setting_of(config, module, "alpha_pattern", "lora_alpha")
    rank = ranks.integer(rank_key)
    for tensor, rank_axis in ((factors["A"], 0), (factors["B"], 1)):
        if tensor.dtype not in FLOAT_DTYPES or len(tensor.shape) != 2 or tensor.shape[rank_axis] != rank:
            raise cannot_load(
                f"{tensor.name:.200} is {list(tensor.shape)} of {tensor.dtype}, and no float matrix of rank {rank}",
                f"Check that {LORA_CONFIG} and the weights come from the same adapter.",
            )
    divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
    return StoredFactors(factors["A"], factors["B"], alphas.number(alpha_key, allow_zero=True) / divisor)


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
