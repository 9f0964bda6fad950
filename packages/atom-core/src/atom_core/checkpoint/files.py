"""Finds a checkpoint's folder, and the files in it that hold the weights."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path

from atom_core.checkpoint import gguf_names, limits
from atom_core.checkpoint.hub import Repository, is_repository_name
from atom_core.checkpoint.json_files import opened, read_json, too_large
from atom_core.checkpoint.names import (
    CONFIG,
    GENERATION_CONFIG,
    GGUF_LINK,
    INDEX,
    LORA_CONFIG,
    LORA_WEIGHTS,
    MMPROJ_LINK,
    MODULES,
    PIPELINE_INDEX,
    SINGLE_FILE,
)
from atom_core.errors import CheckpointError, cannot_load

FORMAT_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "of quantization_config.json",
    "quant_model_description.json": "modelslim",
}
"""Files that declare a weight format beside config.json, and the format's name where they give none."""

_POOLING = (
    MODULES,
    f"[0-9]_*/{CONFIG}",
    f"[0-9]_Dense/{SINGLE_FILE}",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
)
_MISTRAL_CONFIG = "params.json"
_TOKENIZER = (
    "token*",
    "*.model",
    "vocab*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template*",
    "*processor_config.json",
)
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors")
_PATH_STARTS = ("/", ".", "~")
_DOWNLOAD_AGAIN = "If a download was interrupted, run it again."
_NOT_MISTRAL = (
    "ATOM does not read Mistral's own format (params.json and consolidated.safetensors). "
    f"Download the model in transformers' format, which has {CONFIG} and model*.safetensors."
)
_PICKLE = (
    "is a pickle, which can run code. If you trust it, load the model with transformers "
    "and call save_pretrained, which writes safetensors."
)

_lora_folders: dict[str, Path] = {}


def locate(
    model: str | Path,
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
    tokenizer: bool = False,
) -> Path:
    """The folder `model`, one that stands for the GGUF file that it names, or else that hub repository's download."""
    if file := find_gguf(model, revision=revision, cache_dir=cache_dir, token=token):
        from atom_core.checkpoint.gguf.folder import folder_for

        return folder_for(file, tokenizer)
    path = Path(model).expanduser()
    if os.path.isdir(path):
        return path

    download = Repository(str(model), revision, cache_dir, token).download
    settings = (CONFIG, GENERATION_CONFIG, INDEX, PIPELINE_INDEX, *FORMAT_FILES, *_POOLING)
    folder = download(*settings, *_TOKENIZER if tokenizer else ())
    if not (folder / CONFIG).exists():
        folder = download(LORA_CONFIG, _MISTRAL_CONFIG)
    if not weights:
        return folder
    # By name, because many repositories hold the weights a second time in another form.
    if weight_map := read_index(folder):
        return download(*sorted(set(weight_map.values())))
    return download(SINGLE_FILE, "model*-of-*.safetensors")


def locate_lora(lora: str) -> Path:
    """The folder `lora`, or else the download of that hub repository."""
    folder = local_lora(lora)
    if folder is None:
        return Repository(lora).download(LORA_CONFIG, LORA_WEIGHTS)
    if not os.path.isdir(folder):
        remedy = "Check the path. If you meant an adapter on the hub, fetch it with `hf download` and give its folder."
        raise cannot_load(f"{folder} is not a folder", remedy)
    return folder


def local_lora(lora: str) -> Path | None:
    """The whole path that `lora` means, or None if it is a name on the hub.

    A path stays one after its folder has gone: it would otherwise be sent to the hub, where anyone could own that name.
    """
    path = Path(lora).expanduser().absolute()
    if os.path.isdir(path):
        _lora_folders[lora] = path
    if lora in _lora_folders:
        return _lora_folders[lora]
    owner, slash, _ = lora.partition("/")
    is_in_a_folder = slash and os.path.isdir(owner)
    return path if lora.startswith(_PATH_STARTS) or lora.count("/") > 1 or is_in_a_folder else None


def find_gguf(
    model: str | Path, *, revision: str | None = None, cache_dir: str | None = None, token: str | bool | None = None
) -> Path | None:
    """The GGUF file that `model` names, which is downloaded if need be. None for another kind of checkpoint.

    The name is a file, or else a folder or a hub repository, with a tag after a colon if that has several models.
    """
    if is_gguf(model):
        return Path(model).expanduser()
    place, tag = split_tag(str(model))
    path = Path(place).expanduser()
    if os.path.isdir(path):
        files = _files_near(path)
        is_gguf_folder = tag or gguf_names.are_gguf(files)
        return path / gguf_names.choose(files, tag, place) if is_gguf_folder else None
    if os.path.exists(path):
        remedy = (
            f"Leave out :{tag}." if tag else f"Give the folder that holds {CONFIG} and the weights, or a GGUF file."
        )
        raise cannot_load(f"{path} is a file", remedy)
    _require_hub_name(place, tag)
    if tag is None and "/" not in place:  # only the hub's oldest models have no owner, and none is GGUF
        return None

    repository = Repository(place, revision, cache_dir, token)
    listing = repository.listing()
    if not (tag or gguf_names.are_gguf(listing.files)):
        return None
    file = gguf_names.choose(listing.files, tag, place, is_cached_copy=listing.cached is not None)
    return repository.download(*map(glob.escape, gguf_names.needed_files(listing.files, file))) / file


def split_tag(model: str) -> tuple[str, str | None]:
    """The two halves of a name such as ORG/REPO:Q4_K_M. The colon of an existing path or of a URL divides nothing."""
    place, _, tag = model.rpartition(":")
    has_tag = place and tag and not tag.startswith("/") and not os.path.exists(os.path.expanduser(model))
    return (place, tag) if has_tag else (model, None)


def _files_near(folder: Path) -> list[str]:
    """A large model's quantizations each have a subfolder."""
    paths = (*folder.glob("*"), *folder.glob(f"*/*{gguf_names.SUFFIX}"))
    return [str(path.relative_to(folder)) for path in paths]


def _require_hub_name(name: str, tag: str | None) -> None:
    """A mistyped path is not sent to the hub."""
    path = Path(name).expanduser()
    if name.endswith(gguf_names.SUFFIX) and tag is None:
        raise cannot_load(f"there is no file {path}", "Check the path. A file on the hub is named as ORG/REPO:FILE.")
    if name.startswith(_PATH_STARTS):
        raise cannot_load(f"{path} is not a folder", "Check the path.")
    if not is_repository_name(name):
        raise cannot_load(f"{name} is not a folder", "Check the path. A name on the hub has the form ORG/REPO.")


def is_gguf(model: str | Path) -> bool:
    """Whether this is a file that says so in its name or, as Ollama's blobs do, in its first bytes."""
    path = Path(model).expanduser()
    if not os.path.isfile(path):
        return False
    with opened(path) as (file, _):
        return path.suffix == gguf_names.SUFFIX or file.read(4) == b"GGUF"


def gguf_of(folder: Path) -> Path | None:
    """The GGUF file that a folder stands for, if it does."""
    link = folder / GGUF_LINK
    return link.readlink() if link.is_symlink() else None


def mmproj_of(folder: Path) -> Path | None:
    """The file with the vision encoder of the GGUF model that a folder stands for, if it has one."""
    link = folder / MMPROJ_LINK
    return link.readlink() if link.is_symlink() else None


def shown_name(model: str | Path) -> str:
    """What to call a model in a log: the user's GGUF file, and not the folder that stands for it."""
    return str(gguf_of(Path(model)) or model)


def refuse_lora(folder: Path) -> None:
    """transformers would apply a PEFT adapter that it finds in the folder, so ATOM must not pass over one."""
    if (folder / LORA_CONFIG).exists():
        raise cannot_load(
            f"{folder} holds a PEFT adapter, which ATOM would not apply",
            "Merge it into its model with PEFT's merge_and_unload, and save that to a new folder with save_pretrained. "
            "Or serve its base model, and give the adapter through the host's LoRA options.",
        )


def no_config(folder: Path) -> CheckpointError:
    """The refusal of a folder without config.json, with advice for what it holds instead."""
    if (folder / PIPELINE_INDEX).exists():
        remedy = "It is a diffusion pipeline. Install atom-omni, and serve it with `vllm serve --omni`."
    elif (folder / _MISTRAL_CONFIG).exists():
        remedy = _NOT_MISTRAL
    else:
        remedy = f"Give the folder that holds it and the weights. {_DOWNLOAD_AGAIN}"
    return cannot_load(f"{folder} has no {CONFIG}", remedy)


def read_index(folder: Path, single_file: str = SINGLE_FILE) -> dict[str, str]:
    """Each tensor's file. Empty with no index, or beside the single file, which transformers also prefers."""
    index = folder / f"{single_file}.index.json"
    if not index.exists() or (folder / single_file).exists():
        return {}
    weight_map = read_json(index, limits.INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise cannot_load(f'{index} needs a "weight_map" from tensor names to file names')
    if len(files := set(weight_map.values())) > limits.SHARDS:
        raise too_large(str(index), len(files), "files", limits.SHARDS)
    for file in files:
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise cannot_load(
                f"{index} points outside its checkpoint, to {file!r}",
                "Put that file, or a link to it, into the folder, and list it by its name there.",
            )
    return weight_map


def weight_files(folder: Path, weight_map: Mapping[str, str], single_file: str = SINGLE_FILE) -> list[str]:
    """The files that the index lists, or else the single file, or else every shard. Raises if any is absent."""
    if weight_map:
        files = sorted(set(weight_map.values()))
    elif (folder / single_file).exists():
        return [single_file]
    else:
        # A diffusion model's folder also holds variants of its weights, under other names.
        files = _unindexed_files(folder) if single_file == SINGLE_FILE else []
    if not files:
        raise cannot_load(f"{folder} has neither {single_file} nor shards of it", _advice(folder))
    if missing := [file for file in files if not os.path.exists(folder / file)]:
        raise cannot_load(f"{folder} lacks {', '.join(missing[:5])}, of its {len(files)} shards", _DOWNLOAD_AGAIN)
    return files


def _unindexed_files(folder: Path) -> list[str]:
    """With the shards that their numbers imply, so that a lost one is named."""
    present = [path.name for path in folder.glob("*.safetensors") if path.exists()]
    files = {name for name in present if not name.startswith(("consolidated", "adapter_", "."))}
    shards = [shard for name in sorted(files) if (shard := _NUMBERED_SHARD.fullmatch(name))]
    for shard in {(shard["stem"], shard["count"]): shard for shard in reversed(shards)}.values():
        count = int(shard["count"])
        if count + len(files) > 2 * limits.SHARDS:
            raise too_large(str(folder), count, "shards", limits.SHARDS)
        # Some count from zero, and then end at the count or just before it. The tensors show whether one is lost.
        numbers = range(count) if int(shard["number"]) == 0 else range(1, count + 1)
        digits = len(shard["number"])
        files.update(f"{shard['stem']}-{number:0{digits}}-of-{shard['count']}.safetensors" for number in numbers)
    return sorted(files)


def _advice(folder: Path) -> str:
    present = {path.suffix: path.name for path in folder.iterdir() if path.exists() and path.stem != "training_args"}
    if any(folder.glob("consolidated*")):
        return _NOT_MISTRAL
    for suffix in (".bin", ".pt", ".pth"):
        if suffix in present:
            return f"{present[suffix]} {_PICKLE}"
    return f"ATOM reads only safetensors and GGUF weights. {_DOWNLOAD_AGAIN}"
