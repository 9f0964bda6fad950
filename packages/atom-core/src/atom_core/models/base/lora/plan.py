"""Finds the layer for each part of an adapter, and checks that it fits."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.peft import MERGE, StoredLayer, StoredLora, read_lora
from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import CheckpointError, UnsupportedError, cannot_load
from atom_core.kernels.features import Feature
from atom_core.layers.embedding import Embedding, LMHead
from atom_core.layers.linear import Linear
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.experts import Experts
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import RMSNorm
from atom_core.layers.pooling import AnswerClassifier
from atom_core.models.base.family import Family
from atom_core.models.base.lora.experts import PlannedExperts, plan_experts

_EMBEDDINGS = "model.embed_tokens"
_OUTPUT_LAYER = "lm_head"
# PEFT wraps a module again for each of its parameters, and transformers 4 had a module for each expert.
_OF_EXPERTS = re.compile(r"(?P<path>.+\.experts)((\.base_layer)*|\.(?P<expert>\d{1,9})\.(?P<part>gate|up|down)_proj)")
_MOST_PADDING = 1024
"""Resizing a table to its tokenizer drops the rows that pad it. One that lacks more is another model's."""


class PlannedLayer(NamedTuple):
    """A part of an adapter that fits its layer."""

    stored: StoredLayer
    scale: float
    parent: nn.Module


class LoraPlan(NamedTuple):
    """All of an adapter that this pipeline stage uses."""

    layers: Mapping[nn.Module, PlannedLayer]
    experts: Mapping[Experts, Sequence[PlannedExperts]]


def plan_lora(model: Family, folder: Path) -> LoraPlan:
    """Raises CheckpointError for what does not fit. It reads no weights but the factors of a vision encoder."""
    model.context.require(Feature.LORA, "LoRA")
    if model.context.groups.pcp.size > 1:
        raise UnsupportedError("ATOM does not run LoRA under PCP. Use TP instead.")
    if model.on_transformers:
        raise UnsupportedError(f"ATOM does not run LoRA on the Transformers back end. {MERGE}")
    lora = read_lora(folder)
    adaptable = adaptable_layers(model)
    skipped = re.compile("|".join(model.skipped))
    layers = {}
    of_experts = defaultdict(list)
    for path, stored in _with_ties(model, _by_path(model, lora)).items():
        if path == _OUTPUT_LAYER and isinstance(model.classifier, AnswerClassifier):
            raise _not_adapted(stored, "and ATOM does not adapt the output layer of a reranker")
        if skipped.fullmatch(f"{path}.weight"):
            continue
        if path.startswith("vision_encoder."):
            _require_untrained(stored)
        elif (found := _OF_EXPERTS.fullmatch(path)) and found["path"] in adaptable:
            of_experts[found["path"]].append((stored, found["part"], int(found["expert"] or 0)))
        elif path in adaptable:
            layers[adaptable[path]] = _plan_layer(lora, stored, adaptable[path], _parent_of(model, path))
        elif path.startswith("classifier.") and model.classifier is None:
            raise cannot_load(
                f"its adapter has a classifier's head, {stored.name:.200}, and this model is not a classifier",
                "Save the base from AutoModelForSequenceClassification with the adapter's num_labels, and serve that.",
            )
        else:
            raise _not_adapted(stored, "which is not one of this model's layers that ATOM adapts")
    experts = {}
    for path, parts in of_experts.items():
        moe = _parent_of(model, path)
        assert isinstance(moe, MoE)
        experts[moe.experts] = plan_experts(lora, moe, parts)
    return LoraPlan(layers, experts)


def adaptable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By path. A draft head has none, since its guesses cannot change a text."""
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, Embedding | Experts) or (isinstance(module, Linear | RMSNorm) and module.is_adaptable)
        if not path.startswith(("mtp.", "vision_encoder."))
    }


def _parent_of(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule(path.rpartition(".")[0])


def _by_path(model: Family, lora: StoredLora) -> dict[str, StoredLayer]:
    by_path: dict[str, StoredLayer] = {}
    for stored in lora.layers:
        path = model.own_name(f"{stored.name}.weight").removesuffix(".weight")
        if by_path.setdefault(path, stored) is not stored:
            raise cannot_load(f"its adapter changes {stored.name:.200} under two names", "Save the adapter again.")
    return by_path


def _with_ties(model: Family, by_path: dict[str, StoredLayer]) -> dict[str, StoredLayer]:
    """Where the embeddings are also the output layer, PEFT saves only once what the two share."""
    if not model.is_tied:
        return by_path
    for own_path, other_path in ((_OUTPUT_LAYER, _EMBEDDINGS), (_EMBEDDINGS, _OUTPUT_LAYER)):
        if not (other := by_path.get(other_path)):
            continue
        own = by_path.get(own_path, StoredLayer(own_path))
        if other.has_base_weight and not own.weight:
            own = by_path[own_path] = replace(own, weight=other.weight)
        if own_path == _OUTPUT_LAYER and other.token_rows and not own.token_rows:
            by_path[own_path] = replace(own, token_rows=other.token_rows, token_ids=other.token_ids)
    return by_path


def _require_untrained(stored: StoredLayer) -> None:
    """The usual targets also match a vision encoder, where training on text leaves one factor at zero."""
    if stored.lora_a and stored.lora_b and not stored.weight:
        files = MappedFiles(FileWatch({stored.lora_a.file}))
        if not (files.view(stored.lora_b).any() and files.view(stored.lora_a).any()):
            return
    raise cannot_load(
        f"its adapter has trained {stored.name:.200}, and ATOM does not adapt a vision encoder",
        f"For text alone, start the server without images. {MERGE}",
    )


def _plan_layer(lora: StoredLora, stored: StoredLayer, layer: nn.Module, parent: nn.Module) -> PlannedLayer:
    if isinstance(layer, Embedding | LMHead):
        shapes = _vocabulary_shapes(stored, layer)
    elif isinstance(layer, Linear):
        shapes = _linear_shapes(stored, layer, parent)
    else:
        assert isinstance(layer, RMSNorm)
        shapes = {"weight": [layer.size]}
    for part, shape in _stored_shapes(stored):
        if part not in shapes:
            raise _not_adapted(stored, f"whose {part} ATOM does not adapt")
        if shape != shapes[part]:
            raise cannot_load(
                f"its adapter makes {stored.name} a matrix of {shape}, where the model has {shapes[part]}",
                "Serve it on the model that it was trained on. A classifier needs the same number of labels.",
            )
    return PlannedLayer(stored, lora.scale_of(stored.name, stored.lora_a.shape[0]) if stored.lora_a else 0.0, parent)


def _stored_shapes(stored: StoredLayer) -> Iterator[tuple[str, list[int]]]:
    if stored.lora_a and stored.lora_b:
        yield "factors", [stored.lora_b.shape[0], stored.lora_a.shape[1]]
    for part in ("magnitudes", "weight", "bias", "token_rows"):
        tensor: StoredTensor | None = getattr(stored, part)
        if tensor:
            yield part, list(tensor.shape)


def _linear_shapes(stored: StoredLayer, linear: Linear, parent: nn.Module) -> dict[str, list[int]]:
    """Those that each part may have."""
    matrix = [linear.out_features, linear.in_features]
    if not stored.weight:
        return {"factors": matrix, "magnitudes": matrix[:1]}
    if isinstance(parent, GatedMLP):
        raise _not_adapted(stored, "and ATOM does not take a whole MLP from modules_to_save")
    if linear.has_bias and not stored.bias:
        raise cannot_load(f"its adapter lacks the bias of {stored.name}", "Save the adapter again.")
    return {"weight": matrix, "bias": matrix[:1]} if linear.has_bias else {"weight": matrix}


def _vocabulary_shapes(stored: StoredLayer, layer: Embedding | LMHead) -> dict[str, list[int]]:
    """As `_linear_shapes`. Training may have resized the vocabulary."""
    is_table = isinstance(layer, Embedding)
    hidden_size = len(layer.columns)
    base_size = layer.vocab_size - layer.context.num_new_tokens
    shapes = dict(_stored_shapes(stored))
    size = shapes["factors"][is_table] if "factors" in shapes else next(iter(shapes.get("weight", ())), base_size)
    if size < base_size - _MOST_PADDING:
        size = base_size
    if (needed := max(size, max(stored.token_ids, default=0) + 1)) > layer.vocab_size:
        raise cannot_load(
            f"its adapter has new tokens: {stored.name} needs a vocabulary of {needed}, and not {layer.vocab_size}",
            "Start the server with the adapter's tokenizer, and give vLLM's --hf-overrides or SGLang's "
            f"""--json-model-override-args '{{"vocab_size": {needed}, "stored_vocab_size": {base_size}}}'.""",
        )
    if stored.magnitudes and (stored.token_rows or (size != base_size and not stored.weight)):
        raise _not_adapted(stored, "where ATOM runs DoRA only on a whole table")
    return {
        "factors": [hidden_size, size] if is_table else [size, hidden_size],
        "magnitudes": [hidden_size if is_table else size],
        "weight": [size, hidden_size],
        "token_rows": [len(stored.token_ids), hidden_size],
    }


def _not_adapted(stored: StoredLayer, reason: str) -> CheckpointError:
    remedy = f"Check that it was trained on this model. {MERGE}"
    return cannot_load(f"its adapter changes {stored.name:.200}, {reason}", remedy)
