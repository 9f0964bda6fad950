"""Embedders and rerankers. A GGUF file says how it pools with one key, which becomes sentence-transformers' files."""

import json
import re
from typing import Any

from gguf import PoolingType

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf.header import Header, corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.names import CONFIG, MODULES

CLASSIFIER = "cls.output.weight"
"""The tensor that makes a file a classifier."""
DENSE_FOLDERS = {"dense_2": "2_Dense", "dense_3": "3_Dense"}
"""The folders of sentence-transformers' Dense modules, by the names of their weights in a file."""

_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_FLAGS = {PoolingType.MEAN: "mean_tokens", PoolingType.CLS: "cls_token", PoolingType.LAST: "lasttoken"}
_YES_AND_NO = ["yes", "no"]
_MESSAGES = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}


def pools(header: Header) -> bool:
    """Whether the model is for embeddings or scores, and not for generating."""
    return CLASSIFIER in header.tensors or _pooling_type(header) != PoolingType.NONE


def answers_yes_or_no(header: Header) -> bool:
    """Whether the classifier is two rows of an output layer, as Qwen3-Reranker's is. Its score is their difference."""
    architecture = header.get("general.architecture", str)
    labels = header.metadata.get(f"{architecture}.classifier.output_labels")
    return not architecture.endswith("bert") and labels == _YES_AND_NO


def dense_shapes(header: Header) -> dict[str, tuple[int, ...]]:
    """Of the weight of each Dense module that the file has, by the module's folder."""
    stored = {folder: header.tensors.get(f"{name}.weight") for name, folder in DENSE_FOLDERS.items()}
    return {folder: tuple(weight.shape) for folder, weight in stored.items() if weight}


def task_config(keys: Keys, architecture: str) -> dict[str, Any]:
    """The keys that make a model of this class of transformers the embedder or the classifier that the file holds."""
    header = keys.header
    if CLASSIFIER not in header.tensors:
        keys.ignore("classifier.output_labels")  # the converter writes those of any encoder's config
    if not pools(header):
        keys.ignore("pooling_type")
        keys.require("attention.causal", architecture.endswith("ForCausalLM"))
        return {}
    family = architecture.removesuffix("ForCausalLM").removesuffix("Model")
    direction = {} if keys.flag("attention.causal", True) else {"is_causal": False}
    if CLASSIFIER not in header.tensors:
        keys.require("pooling_type", *_FLAGS)
        return {"architectures": [f"{family}Model"]} | direction
    keys.require("pooling_type", PoolingType.NONE, PoolingType.RANK)
    labels = dict(enumerate(_labels(keys)))
    return {"architectures": [f"{family}ForSequenceClassification"], "id2label": labels} | direction


def pooling_files(header: Header, tokenizer: bool) -> dict[str, Any]:
    """The contents of JSON files, by name. An embedding is normalized, as llama.cpp's server does by default."""
    if tokenizer and rerank_chat_template(header):
        as_chat = {"transformer_task": "sequence-classification", "modality_config": {"message": {"format": "flat"}}}
        return {"sentence_bert_config.json": as_chat}
    if _pooling_type(header) not in _FLAGS:
        return {}
    dense = dense_shapes(header)
    paths = {"": "Transformer", "1_Pooling": "Pooling", **dict.fromkeys(dense, "Dense"), "4_Normalize": "Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(paths.items())
    ]
    flags = {f"pooling_mode_{flag}": kind == _pooling_type(header) for kind, flag in _FLAGS.items()}
    plain = {"bias": False, "activation_function": "torch.nn.Identity"}
    dense_files = {
        f"{folder}/{CONFIG}": plain | dict(zip(("out_features", "in_features"), shape, strict=False))
        for folder, shape in dense.items()
    }
    return {MODULES: modules, f"1_Pooling/{CONFIG}": flags} | dense_files


def rerank_chat_template(header: Header) -> str | None:
    """A reranker's prompt, which has {query} and {document} in it, as a template for a chat of those two messages."""
    if CLASSIFIER not in header.tensors or _RERANK_TEMPLATE not in header.metadata:
        return None
    pieces = re.split(r"(\{query\}|\{document\})", header.get(_RERANK_TEMPLATE, str))
    if not _MESSAGES.keys() <= set(pieces):
        raise corrupt(header.path, f"{_RERANK_TEMPLATE} has no place for a query and a document")
    # Written out, Qwen's "yes" or "no" would make SGLang's route take the model for one that generates its answer.
    expressions = (_MESSAGES.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)
    return "".join("{{ " + expression + " }}" for expression in expressions)


def _pooling_type(header: Header) -> int:
    return int(header.get(f"{header.get('general.architecture', str)}.pooling_type", int, int(PoolingType.NONE)))


def _labels(keys: Keys) -> list[str]:
    classifier = keys.header.tensors[CLASSIFIER]
    num_rows = classifier.shape[0] if len(classifier.shape) > 1 else 1
    if not keys.has("classifier.output_labels"):
        return [f"LABEL_{index}" for index in range(min(num_rows, limits.HEADS_OR_EXPERTS))]
    labels = keys.items("classifier.output_labels", str)
    if len(labels) != num_rows:
        raise corrupt(keys.header.path, f"it names {len(labels)} labels for the {num_rows} rows of {CLASSIFIER}")
    return labels[:1] if answers_yes_or_no(keys.header) else labels
