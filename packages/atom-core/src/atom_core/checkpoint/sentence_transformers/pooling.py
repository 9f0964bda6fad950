"""Reads how a model's hidden states become an embedding or scores, as sentence-transformers saves it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.names import CONFIG, MODULES
from atom_core.checkpoint.sentence_transformers.dense import Dense, read_dense
from atom_core.checkpoint.sentence_transformers.files import (
    ON_EMBEDDINGS,
    kind_of,
    lacks,
    read_activation_name,
    read_model_settings,
    read_module_settings,
    read_modules,
    read_optional,
    read_transformer_settings,
    refuse_other_keys,
    require_values,
)
from atom_core.checkpoint.sentence_transformers.text_settings import read_text_settings
from atom_core.errors import cannot_load

Mode = Literal["first", "last", "mean"]

_MODES: dict[str, Mode] = {"cls": "first", "lasttoken": "last", "mean": "mean"}
_OLD_SPELLINGS = {"cls_token": "cls", "mean_tokens": "mean"}
_MODE_PREFIX = "pooling_mode_"
_POOLING_KEYS = ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_MODULE_ORDERS = re.compile("Transformer(, LogitScore|, Pooling(, Dense)*(, Normalize)?)?")
_SCORING_TASKS = ("sequence-classification", "text-generation")


@dataclass(frozen=True)
class Pooling:
    """Which of a sequence's hidden states make its result, and what happens to that afterwards."""

    mode: Mode
    normalize: bool = True
    max_length: int | None = None
    """The longest input that the model was made for."""
    dimensions: int | None = None
    """How many of an embedding's first numbers are kept. They are cut after normalizing, and not scaled again."""
    similarity: str = "cosine"
    num_labels: int = 0
    """Of a classifier. An embedder has none."""
    per_token: bool = False
    """Whether the classifier scores each token, so that nothing is pooled."""
    activation: str | None = None
    """The class in torch.nn that a classifier's files name for its logits."""
    padding_id: int | None = None
    """Of a causal classifier, which reads the last token that is not padding."""
    dense: tuple[Dense, ...] = ()
    """An embedding goes through these before it is normalized."""

    def compare(self, first: Tensor, second: Tensor) -> Tensor:
        """How alike two embeddings are. A distance counts as its negative."""
        if self.similarity == "cosine":
            return torch.cosine_similarity(first, second, dim=-1)
        if self.similarity == "dot":
            return torch.linalg.vecdot(first, second)  # type: ignore[no-any-return]
        return -torch.dist(first, second, p=2 if self.similarity == "euclidean" else 1)

    def activate(self, logits: Tensor) -> Tensor:
        """A classifier's scores."""
        return apply_activation(self.activation or "Identity", logits)

    def unpadded_length(self, token_ids: Sequence[int]) -> int:
        """Without the padding at the input's end, which no earlier token can see. One token always stays."""
        length = len(token_ids)
        while length > 1 and token_ids[length - 1] == self.padding_id:
            length -= 1
        return length


def apply_activation(name: str, values: Tensor) -> Tensor:
    """`name` is a class in torch.nn."""
    result: Tensor = values.softmax(-1) if name == "Softmax" else getattr(nn, name)()(values)
    return result


def declares_pooling(folder: Path) -> bool:
    """Whether the folder says that it is for embeddings, in a way that ATOM has or not."""
    return any(module.text("type").endswith("Pooling") for module in read_modules(folder))


def read_pooling(folder: Path) -> Pooling | None:
    """None if the folder does not say. Whatever would change the embedding, and ATOM lacks, is refused."""
    modules = read_modules(folder)
    if not modules:
        return None
    kinds = list(map(kind_of, modules))
    if not _MODULE_ORDERS.fullmatch(order := ", ".join(kinds)):
        raise lacks(
            f"the modules {order:.200}, and after a Transformer ATOM runs only Pooling, Dense and Normalize, "
            "or else LogitScore"
        )
    if path := modules[0].text("path", ""):
        raise lacks(f"its transformer in the folder {path:.200}")
    if "Pooling" not in kinds:
        return None
    if "Normalize" in kinds:
        normalizing = read_module_settings(folder, modules[-1], required=False)
        refuse_other_keys(normalizing, ON_EMBEDDINGS)
        require_values(normalizing, ON_EMBEDDINGS)
    model = read_model_settings(folder)
    require_values(model, {"similarity_fn_name": _SIMILARITIES})
    return Pooling(
        _read_mode(read_module_settings(folder, modules[1], required=True)),
        normalize="Normalize" in kinds,
        max_length=read_text_settings(folder).max_length,
        dimensions=model.integer("truncate_dim") if model.has("truncate_dim") else None,
        similarity=model.text("similarity_fn_name", "cosine"),
        dense=tuple(read_dense(folder, module) for module in modules if kind_of(module) == "Dense"),
    )


def check_task(folder: Path, classifies: bool) -> None:
    """Raises if the files are for the other one of embedding and classifying than the architecture is."""
    transformer = read_transformer_settings(folder)
    is_cross_encoder = read_model_settings(folder).values.get("model_type") == "CrossEncoder"
    is_for_scores = is_cross_encoder or transformer.values.get("transformer_task") in _SCORING_TASKS
    if is_for_scores and not classifies:
        raise lacks("the scores of a CrossEncoder, from an architecture that has no classifier")
    if classifies and declares_pooling(folder):
        raise cannot_load(
            f"its {MODULES} asks for embeddings, and its architecture is a classifier",
            f"To classify, remove {MODULES}. To embed, load it with SentenceTransformer and save it again.",
        )


def read_activation(folder: Path) -> str | None:
    """The class in torch.nn that a classifier's files name, wherever their release of the library put it."""
    config = read_optional(folder, CONFIG)
    places = (
        (read_model_settings(folder), "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    return next((read_activation_name(place, key) for place, key in places if place.has(key)), None)


def _read_mode(config: Config) -> Mode:
    flags = [key for key in config.values if key.startswith(_MODE_PREFIX)]
    refuse_other_keys(config, (*_POOLING_KEYS, *flags))
    if isinstance(config.values.get("pooling_mode"), str):
        names = [config.text("pooling_mode")]
    else:
        flagged = [key.removeprefix(_MODE_PREFIX) for key in flags if config.flag(key, False)]
        names = config.texts("pooling_mode", flagged or ["mean"])
    if names != ["lasttoken"] and not config.flag("include_prompt", True):
        raise lacks("include_prompt off, and a server cannot tell where a prompt ends")
    match [_OLD_SPELLINGS.get(name, name) for name in names]:
        case [name] if name in _MODES:
            return _MODES[name]
    raise lacks(f"the pooling {' and '.join(names) or 'of nothing':.200}, and ATOM has only {', '.join(_MODES)}")
