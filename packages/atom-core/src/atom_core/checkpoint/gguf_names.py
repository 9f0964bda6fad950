"""Chooses among the GGUF files of a folder or a hub repository, by a tag such as Q4_K_M."""

import re
from collections.abc import Sequence
from pathlib import Path

from atom_core.checkpoint.names import CONFIG, LORA_CONFIG
from atom_core.errors import cannot_load

SUFFIX = ".gguf"
MMPROJ_TYPES = ("BF16", "F16", "F32")
"""Among copies of one vision encoder: first the type that encoders are trained in, and last the quantized ones."""

# Vision encoders, importance matrices and draft heads, as llama.cpp names them.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-|^\.", re.IGNORECASE)
_PART_NUMBER = re.compile(r"-\d{5}-of-\d{5}$")
_LAST_WORD = re.compile(r"(UD-)?[^-./]*$", re.IGNORECASE)
_MAX_LISTED = 50


def are_gguf(files: Sequence[str]) -> bool:
    """Whether these files hold a model only as GGUF. Many such repositories have a config.json all the same."""
    has_config = CONFIG in files or LORA_CONFIG in files
    has_safetensors = has_config and any(".safetensors" in file for file in files)
    return not has_safetensors and bool(_models(files))


def choose(files: Sequence[str], tag: str | None, place: str, is_cached_copy: bool = False) -> str:
    """The first part of the one model that `tag` means. `place` is the folder or the repository that has `files`."""
    models = _models(files)
    matches = models if tag is None else _matches(files, tag)
    if len(matches) == 1:
        return matches[0]
    where = f"the cached copy of {place}" if is_cached_copy else place
    if not models:
        raise cannot_load(f"{where} has no GGUF model", f"Leave out :{tag}, or name a place that has GGUF files.")
    for_tag = "" if tag is None else f" for {tag}"
    choices = [f"{place}:{_shortest_tag(files, model)}" for model in (matches or models)[:_MAX_LISTED]]
    raise cannot_load(
        f"{where} has {len(matches) or 'no'} GGUF models{for_tag}", f"Name one of these: {', '.join(choices)}"
    )


def needed_files(files: Sequence[str], model: str) -> list[str]:
    """All parts of the model, and the vision encoder beside it that is likeliest to be its own."""
    parts = [file for file in files if _first_part(file) == model]
    folders = mmproj_folders(Path(model))

    def preference(file: str) -> tuple[int, int, list[bool], str]:
        shared_words = len(_name_words(file) & _name_words(model))
        return (
            folders.index(Path(file).parent),
            -shared_words,
            [not _has_word(file, kind) for kind in MMPROJ_TYPES],
            file,
        )

    encoders = [file for file in files if is_mmproj(Path(file)) and Path(file).parent in folders]
    return parts + sorted(encoders, key=preference)[:1]


def is_mmproj(file: Path) -> bool:
    """Whether this is the name of a vision encoder's file."""
    return file.suffix == SUFFIX and "mmproj" in file.name.lower()


def mmproj_folders(model: Path) -> list[Path]:
    """Where a model's vision encoder may be, the nearest first.

    On the hub, a split model has a folder of its own, often named for its type, below that of the encoder.
    """
    is_split = _PART_NUMBER.search(model.stem)
    is_sorted_by_type = model.parent.name.lower() == _last_word(model.name).lower()
    return [model.parent, model.parent.parent] if is_split or is_sorted_by_type else [model.parent]


def _models(files: Sequence[str]) -> list[str]:
    """The first part of each. One that is there both whole and split counts once."""
    firsts = {_first_part(file) for file in files if file.endswith(SUFFIX) and not _NOT_A_MODEL.search(Path(file).name)}
    by_stem = {_stem(file): file for file in sorted(firsts, key=len, reverse=True)}
    return sorted(by_stem.values())


def _matches(files: Sequence[str], tag: str) -> list[str]:
    if tag.endswith(SUFFIX) and tag in files:
        return [_first_part(tag)]
    models = _models(files)
    word = _stem(tag)
    if whole := [model for model in models if _stem(model).lower() == word.lower()]:
        return whole
    matches = [model for model in models if _has_word(model, word)]
    # Unsloth's UD-Q4_K_M is another mix than Q4_K_M, so it is meant only where there is no plain one.
    return [model for model in matches if not _has_word(model, f"UD-{word}")] or matches


def _shortest_tag(files: Sequence[str], model: str) -> str:
    word = _last_word(model)
    return word if word and _matches(files, word) == [model] else model


def _last_word(file: str) -> str:
    """By custom, the type."""
    word = _LAST_WORD.search(_stem(file))
    return word[0] if word else ""


def _name_words(file: str) -> set[str]:
    """Those before the type."""
    name = _stem(Path(file).name).removesuffix(_last_word(file))
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def _has_word(file: str, word: str) -> bool:
    """F16 is no word of BF16, nor Q4_K of Q4_K_M."""
    return bool(re.search(rf"(^|[-._/]){re.escape(word)}($|[-./])", _stem(file), re.IGNORECASE))


def _stem(file: str) -> str:
    return _PART_NUMBER.sub("", file.removesuffix(SUFFIX))


def _first_part(file: str) -> str:
    return re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", file)
