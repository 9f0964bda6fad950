"""Writes a compressed-tensors checkpoint, with even levels and a scale for each 32 weights."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import FORMAT_FILES
from atom_core.checkpoint.names import CONFIG, INDEX, SINGLE_FILE
from atom_core.checkpoint.plan import plan_load
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import GROUP
from atom_core.layers.moe.experts import Experts
from atom_core.progress import Progress
from atom_core.quantization.rounded import HEAD, Recipe, owner_of
from atom_core.quantization.rounder import Rounded, Rounder
from atom_core.quantization.source import Source

ONLY_STACKS = ("granitemoe", "gemma4_text", "llama4_text", "qwen3_vl_moe_text")
"""The text models whose experts transformers reads only as stacks. It stacks those of other families by itself."""
_SHARD_BYTES = 512 << 20  # one is held in memory
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"}
_STACK_ENDING = re.compile(r"\.(experts\.\w+|\w+\.weight)$")
_CUT_STACKS = "transformers cannot load this family's quantized experts. For it, quantize with --keep-stacks."


class FolderWriter:
    """The format has only linear layers, so each expert of a stack becomes three, as in llm-compressor's output."""

    four_bits = Encoding.OFFSET_INT4

    def __init__(self, source: Source, keep_stacks: bool) -> None:
        self._source = source
        self.scale_dtype = source.model.context.dtype  # as transformers holds them
        self.wanted = {name: recipe for name, recipe in source.recipes.items() if name != HEAD}
        self.chosen = {name: recipe for name, recipe in self.wanted.items() if self._fits(name, recipe, keep_stacks)}

    @property
    def warnings(self) -> list[str]:
        values = self._source.config.values
        kinds = {values.get("model_type"), values.get("text_config", {}).get("model_type")}
        cuts_stacks = any(len(self._source.tensors[name].shape) == 3 for name in self.chosen)
        return [_CUT_STACKS] if cuts_stacks and not kinds.isdisjoint(ONLY_STACKS) else []

    def _fits(self, name: str, recipe: Recipe, keep_stacks: bool) -> bool:
        tensor = self._source.tensors[name]
        if len(tensor.shape) == 2:
            return recipe.in_features(tensor) % GROUP == 0
        experts = self._source.modules[owner_of(name, self._source.modules)]
        assert isinstance(experts, Experts)
        layout = experts.layout
        has_whole_groups = layout.hidden_size % GROUP == layout.intermediate_size % GROUP == 0
        # No other program reads GPT-OSS's experts as integers.
        return has_whole_groups and not (keep_stacks or layout.gpt_oss)

    def write(self, folder: Path, rounder: Rounder, progress: Progress) -> Path:
        """Returns `folder`, which is empty at first."""
        source = self._source
        _save_in_shards(folder, self._converted(rounder, progress))
        _copy_other_files(source.folder, folder)
        values = {**source.config.values, "quantization_config": self._declaration()}
        (folder / CONFIG).write_text(json.dumps(values, indent=2) + "\n")
        plan_load(Backbone(device=None, images=False).build(Config.read(folder), torch.float32), folder)
        return folder

    def _converted(self, rounder: Rounder, progress: Progress) -> Iterator[dict[str, Tensor]]:
        source = self._source
        recipes = {source.tensors[name].name: recipe for name, recipe in self.chosen.items()}
        for stored, values in source.read(list(source.stored.values()), "Quantizing", progress):
            if recipe := recipes.get(stored.name):
                yield from _packed_layers(stored.name, rounder.round(stored.name, values, recipe), recipe)
            else:
                yield {stored.name: values.clone()}

    def _declaration(self) -> dict[str, Any]:
        source = self._source
        chosen = {source.tensors[name].name for name in self.chosen}
        matrices = {name for name, one in source.stored.items() if name.endswith(".weight") and len(one.shape) == 2}
        plain_modules = {name.removesuffix(".weight") for name in matrices - chosen}
        weights = {"type": "int", "num_bits": source.bits, "strategy": "group", "group_size": GROUP, "symmetric": True}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}},
            "ignore": sorted(plain_modules | {"lm_head"}),
        }


def _packed_layers(name: str, rounded: Rounded, recipe: Recipe) -> Iterator[dict[str, Tensor]]:
    names = [name]
    layers = [rounded]
    if rounded.codes.ndim == 3:
        parent = _STACK_ENDING.sub("", name)
        parts = ("gate", "up") if len(recipe.parts) == 2 else ("up" if name.endswith(".up_proj") else "down",)
        names = [
            f"{parent}.experts.{expert}.{part}_proj.weight" for expert in range(len(rounded.codes)) for part in parts
        ]
        # safetensors takes no views of one tensor.
        layers = [Rounded(one.codes.clone(), one.scales.clone()) for one in rounded.matrices(recipe)]
    for layer_name, (codes, scales) in zip(names, layers, strict=True):
        shape = torch.tensor([len(scales), scales.shape[1] * GROUP])
        yield {
            f"{layer_name}_packed": codes.view(torch.int32),
            f"{layer_name}_scale": scales,
            f"{layer_name}_shape": shape,
        }


def _save_in_shards(folder: Path, groups: Iterable[dict[str, Tensor]]) -> None:
    """The tensors of a group stay in one file."""
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total_size = 0
    saved_size = 0

    def save() -> None:
        path = folder / str(len(shards))
        try:
            save_file(waiting, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"Writing the checkpoint failed: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner may read
        shards.append(list(waiting))
        waiting.clear()

    for group in groups:
        if total_size - saved_size >= _SHARD_BYTES:
            save()
            saved_size = total_size
        waiting.update(group)
        total_size += sum(tensor.nbytes for tensor in group.values())
    save()

    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2)
    )


def _copy_other_files(source: Path, folder: Path) -> None:
    """The tokenizer, the chat template, the licence and the like."""
    for path in source.iterdir():
        is_of_weights = not _WEIGHT_SUFFIXES.isdisjoint(path.suffixes) or path.name in FORMAT_FILES
        if path.is_file() and not is_of_weights and not path.name.startswith("."):
            shutil.copyfile(path, folder / path.name)
    if (templates := source / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name)
