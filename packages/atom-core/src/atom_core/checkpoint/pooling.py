"""Reads the files in which sentence-transformers says how a model's hidden states become an embedding."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import read_json, read_json_list
from atom_core.checkpoint.names import CONFIG, MODULES
from atom_core.errors import CheckpointError, cannot_load

Mode = Literal["first", "last", "mean"]

_MODES: dict[str, Mode] = {"cls": "first", "lasttoken": "last", "mean": "mean"}
_OLD_SPELLINGS = {"cls_token": "cls", "mean_tokens": "mean"}
_MODE_PREFIX = "pooling_mode_"
_REMEDY = "Run it with sentence-transformers."


@dataclass(frozen=True)
class Pooling:
    """Which of a sequence's hidden states make its embedding, and whether that is scaled to unit length."""

    mode: Mode
    normalize: bool = True
    max_length: int | None = None
    """The longest input that the model was made for."""


def declares_pooling(folder: Path) -> bool:
    """Whether the folder says that it is for embeddings, in a way that ATOM has or not."""
    return "Pooling" in map(_kind, _read_modules(folder))


def read_pooling(folder: Path) -> Pooling | None:
    """None if the folder does not say. Whatever would change the embedding, and ATOM lacks, is refused."""
    modules = _read_modules(folder)
    if not modules:
        return None
    kinds = list(map(_kind, modules))
    if kinds not in (["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _lacks(f"the modules {', '.join(kinds):.200}, and ATOM runs only Transformer, Pooling and Normalize")
    if path := modules[0].text("path", ""):
        raise _lacks(f"its transformer in the folder {path:.200}")
    if "Pooling" not in kinds:
        return None
    return Pooling(_read_mode(folder, modules[1]), "Normalize" in kinds, _read_max_length(folder))


def _read_modules(folder: Path) -> list[Config]:
    entries = read_json_list(folder / MODULES) if (folder / MODULES).exists() else []
    if not all(isinstance(entry, dict) for entry in entries):
        raise cannot_load(f"{MODULES} must list objects")
    return [Config(entry, file=MODULES) for entry in entries]


def _kind(module: Config) -> str:
    return module.text("type").rpartition(".")[2]


def _read_mode(folder: Path, module: Config) -> Mode:
    file = Path(module.text("path"), CONFIG)
    if file.is_absolute() or ".." in file.parts or "\0" in str(file):
        raise module.invalid("path", "must lie inside the checkpoint")
    config = Config(read_json(folder / file), file=str(file))
    if not config.flag("include_prompt", True):
        raise _lacks("include_prompt off, and a server cannot tell where a prompt ends")
    if isinstance(config.values.get("pooling_mode"), str):
        names = [config.text("pooling_mode")]
    else:
        flags = (key for key in config.values if key.startswith(_MODE_PREFIX) and config.flag(key, False))
        names = config.texts("pooling_mode", [key.removeprefix(_MODE_PREFIX) for key in flags])
    match [_OLD_SPELLINGS.get(name, name) for name in names]:
        case [name] if name in _MODES:
            return _MODES[name]
    raise _lacks(f"the pooling {' and '.join(names) or 'of nothing':.200}, and ATOM has only {', '.join(_MODES)}")


def _read_max_length(folder: Path) -> int | None:
    file = min(folder.glob("sentence_*_config.json"), default=None)
    if file is None:
        return None
    config = Config(read_json(file), file=file.name)
    if config.flag("do_lower_case", False):
        raise _lacks("do_lower_case outside its tokenizer")
    return config.integer("max_seq_length") if config.has("max_seq_length") else None


def _lacks(what: str) -> CheckpointError:
    return cannot_load(f"its sentence-transformers files ask for {what}", _REMEDY)
