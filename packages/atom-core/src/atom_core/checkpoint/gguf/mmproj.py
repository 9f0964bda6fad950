"""llama.cpp keeps a vision encoder in a file of its own, the mmproj. This finds the one that belongs to a model."""

import logging
import math
from pathlib import Path

from atom_core.checkpoint.gguf.header import Header, corrupt, read_header
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import Values, WithImages, mapping_of
from atom_core.checkpoint.gguf.pooling import pools
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.checkpoint.gguf_names import MMPROJ_TYPES, is_mmproj, mmproj_folders
from atom_core.errors import CheckpointError, cannot_load

logger = logging.getLogger(__name__)

_REMEDY = "To serve text alone, move the mmproj file to another folder."
_TYPICAL_MATRIX = "v.blk.0.attn_out.weight"
_OF_THE_WHOLE = ("dtype", "quantization_config", "tie_word_embeddings")


def find_mmproj(file: Path) -> Path | None:
    """The one beside a model's file that fits it. It logs why it finds none, and raises if several encoders fit."""
    candidates = _candidates(file)
    if not candidates or pools(model := read_header(file)):
        return None
    fitting = []
    misfits = []
    for path in candidates:
        try:
            fitting.append(_require_fit(model, read_header(path)))
        except CheckpointError as error:
            misfits.append(str(error))
    if not fitting:
        logger.warning("ATOM serves %s for text alone, without the mmproj beside it. %s", file, " ".join(misfits[:5]))
        return None
    return _choose(model, fitting).path


def _candidates(file: Path) -> list[Path]:
    for folder in mmproj_folders(file):
        if found := [path for path in folder.glob("*") if is_mmproj(path) and path != file]:
            return sorted(found)
    return []


def _require_fit(model: Header, mmproj: Header) -> Header:
    architecture = model.get("general.architecture", str)
    mapping = mapping_of(model)
    if not mapping.vision:
        raise CheckpointError(f"ATOM has no vision encoder for a {architecture} file, such as {mmproj.path.name}.")
    mapping.vision_of(mmproj)
    wanted = {
        "width": model.get(f"{architecture}.embedding_length", int),
        "number of deepstack layers": model.get(f"{architecture}.n_deepstack_layers", int, 0),
    }
    found = (
        mmproj.get("clip.vision.projection_dim", int),
        sum(map(bool, mmproj.get("clip.vision.is_deepstack_layers", list, []))),
    )
    for (trait, value), own in zip(wanted.items(), found, strict=True):
        if own != value:
            raise CheckpointError(f"The {trait} of {mmproj.path.name} is {own}, and the model's is {value}.")
    return mmproj


def _choose(model: Header, fitting: list[Header]) -> Header:
    """Files of one name are copies of one encoder."""
    namesakes = [mmproj for mmproj in fitting if _name_of(mmproj) == _name_of(model)]
    copies = namesakes or fitting
    if len(set(map(_name_of, copies))) > 1:
        listed = ", ".join(f"{mmproj.path.name} ({_name_of(mmproj)})" for mmproj in copies[:5])
        raise cannot_load(
            f"several vision encoders beside {model.path} fit it, and none has its name, {_name_of(model)}: {listed}",
            "Give the model a folder of its own, with its mmproj file or a link to that.",
        )
    chosen = min(copies, key=_rank_of_type)
    if not namesakes:
        message = "%s fits %s, but was converted from %s and not from %s. Move it away if it is another model's."
        logger.warning(message, chosen.path, model.path.name, _name_of(chosen), _name_of(model))
    return chosen


def _name_of(header: Header) -> str:
    return repr(header.metadata.get("general.name", ""))[:100]


def _rank_of_type(mmproj: Header) -> int:
    kind = mmproj.tensors[_TYPICAL_MATRIX].kind if _TYPICAL_MATRIX in mmproj.tensors else None
    return MMPROJ_TYPES.index(kind) if kind in MMPROJ_TYPES else len(MMPROJ_TYPES)


def with_images(config: Values, vocabulary: Vocabulary, mmproj: Path) -> WithImages:
    """The model's `config` becomes the `text_config` of the whole one, which the result has."""
    header = read_header(mmproj)
    vision = mapping_of(vocabulary.keys.header).vision_of(header)
    keys = Keys(header, "clip.vision", _REMEDY)
    keys.ignore("projector_type", "projection_dim")
    Keys(header, "clip", _REMEDY).require("use_gelu", True)
    described = vision.describe(keys, vocabulary)
    keys.refuse_unread()
    text = {key: value for key, value in config.items() if key not in ("architectures", "quantization_config")}
    whole = {key: config[key] for key in _OF_THE_WHOLE} | described.config
    return described._replace(config=whole | {"text_config": _merged(text, whole.get("text_config", {}))})


def _merged(values: Values, changes: Values) -> Values:
    sections = {key: _merged(values.get(key, {}), one) for key, one in changes.items() if isinstance(one, dict)}
    return values | changes | sections


def encoder_sizes(keys: Keys) -> Values:
    """The keys of a `vision_config` that most families spell alike."""
    return {
        "num_hidden_layers": keys.integer("block_count"),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "patch_size": keys.integer("patch_size"),
    }


def normalization(keys: Keys) -> Values:
    """The keys of an image processor that say how pixels are centred and scaled."""
    values = {key: keys.items(key, float) for key in ("image_mean", "image_std")}
    if any(len(one) != 3 or not math.isfinite(sum(one)) for one in values.values()) or 0 in values["image_std"]:
        raise corrupt(keys.header.path, "it does not give a mean and a deviation for each of three colours")
    return values


def id_of_mark(vocabulary: Vocabulary, token: str) -> int:
    """Of a token that marks an image in a prompt."""
    if token not in vocabulary.ids:
        raise cannot_load(f"{vocabulary.path} lacks the token {token}, which marks an image", _REMEDY)
    return vocabulary.ids[token]
