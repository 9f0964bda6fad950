"""What a checkpoint is and what it needs, from its headers alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import gguf_of, locate
from atom_core.checkpoint.names import PIPELINE_INDEX
from atom_core.checkpoint.plan import plan_load, stored_tensors
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor, headers_without_weights
from atom_core.checkpoint.transformers_classes import find_row
from atom_core.cli import inspect_pipeline, text
from atom_core.errors import NoVisionEncoderError, UnsupportedError
from atom_core.layers.moe.experts import Experts
from atom_core.layers.vision.vit import Dense
from atom_core.machine import format_bytes
from atom_core.models.base.language_model import LanguageModel
from atom_core.parallel.groups import Groups
from atom_core.quantization.rounded import HEAD, owner_of, recipes_for, rounded_bytes
from atom_core.runtime.budget import GIB, room_for_weights
from atom_core.settings import Settings
from atom_core.standalone.pooled import is_for_pooling
from atom_core.standalone.runner import declared_dtype
from atom_core.verification.serving import default_dtype

_MAX_RANKS = 64
_HOST_BYTES = 2 * GIB  # about what a host's own processes take
_CACHE_SHARE = 0.8
_CONTEXT_UNIT = 4096
_RESIDENCY = {
    "whole": "They fit",
    "paged": "They do not fit, so experts will be read from the checkpoint as tokens need them",
    "none": "They do not fit",
}


def examine(name: str, most_ranks: int = _MAX_RANKS) -> dict[str, Any]:
    """The report. Raises CheckpointError if the model would not load."""
    folder = locate(name, weights=False)
    if (folder / PIPELINE_INDEX).exists():
        return inspect_pipeline.examine(name, folder)
    config = Config.read(folder)
    row = find_row(config)
    dtype = declared_dtype(config)
    layouts = []
    backbone = Backbone(device=None, pools=is_for_pooling(folder))
    model = backbone.build(config, dtype)
    file = gguf_of(folder)
    stored = stored_tensors(folder) if file else headers_without_weights(name)
    try:
        plan = plan_load(model, folder, stored)
    except NoVisionEncoderError:
        backbone = replace(backbone, images=False)
        model = backbone.build(config, dtype)
        plan = plan_load(model, folder, stored)
    quantize = Settings.from_environment().quantize
    owned = _bytes_by_module(model, plan.tensors, quantize)
    for ranks in range(1, most_ranks + 1):
        try:
            rank = replace(backbone, groups=Groups.planned(tp=ranks)).build(config, dtype)
            plan.check_shards(rank)
        except UnsupportedError:
            continue
        specs = rank.cache_specs.values()
        weights = sum(size * getattr(rank.get_submodule(path), "local_fraction", 1) for path, size in owned.items())
        layouts.append(
            {
                "tp": ranks,
                "weight_bytes": round(weights),
                "cache_bytes_per_token": sum(spec.bytes_per_token for spec in specs),
                "state_bytes_per_request": sum(spec.bytes_per_request for spec in specs),
            }
        )
    by_dtype: Counter[str] = Counter()
    for tensor in stored.values():
        kind = tensor.kind if isinstance(tensor, BlockTensor) else str(tensor.dtype).removeprefix("torch.")
        by_dtype[kind] += tensor.bytes
    room = room_for_weights(machine.usable_memory())
    longest = model.max_length or _context_length(config)
    fitting = longest and _fitting_context(longest, layouts[0], room)
    return {
        "loads": True,
        "file": file and str(file),
        "weight_files": sorted(map(str, {tensor.file for tensor in plan.tensors.values()})),
        "architecture": config.architectures[0] if model.on_transformers else row.name,
        "general": model.on_transformers,
        "hosts": row.hosts,
        "task": model.context.task,
        "pooling": asdict(model.pooling_in(folder)) if model.context.task == "embed" else None,
        "format": model.weight_format.name,
        "quantize": quantize,
        "dtype": str(dtype).removeprefix("torch."),
        "served_dtype": str(default_dtype(folder, backbone.pools)).removeprefix("torch."),
        "context_length": longest,
        "fitting_context_length": fitting,
        "hidden_size": model.hidden_size,
        "total_bytes": _HOST_BYTES + _held_bytes(layouts[0], fitting or 0),
        "parameters": model.num_parameters,
        "tensors": len(stored),
        "skipped_tensors": len(stored) - len(plan.tensors),
        "bytes_by_dtype": dict(by_dtype.most_common()),
        "per_rank": layouts,
        "room_bytes": room,
        "residency": _residency(model, owned, room),
    }


def _context_length(config: Config) -> int | None:
    """As a host takes it. One with a second RoPE for long texts keeps to the first unless it is asked."""
    decoder = config.language_model
    key = decoder.first_of("original_max_position_embeddings", "max_position_embeddings", "n_positions")
    return decoder.integer(key) if decoder.has(key) else None


def _held_bytes(layout: Mapping[str, int], num_tokens: int) -> int:
    """By a rank with one request of this length."""
    return layout["weight_bytes"] + layout["state_bytes_per_request"] + num_tokens * layout["cache_bytes_per_token"]


def _fitting_context(longest: int, layout: Mapping[str, int], room: int) -> int:
    spare = _CACHE_SHARE * (room - _HOST_BYTES - _held_bytes(layout, 0))
    if longest * layout["cache_bytes_per_token"] <= max(spare, 0):
        return longest
    units = int(spare / layout["cache_bytes_per_token"]) // _CONTEXT_UNIT
    return min(longest, max(units, 1) * _CONTEXT_UNIT)


def _residency(model: LanguageModel, owned: Counter[str], room: int) -> str:
    """How one rank would hold the weights on this machine's CPU."""
    if owned.total() <= room:
        return "whole"
    layers = [size for path, size in owned.items() if isinstance(model.get_submodule(path), Experts)]
    least = owned.total() - sum(layers) + max(layers, default=0)
    return "paged" if least <= room else "none"


def _bytes_by_module(model: LanguageModel, tensors: Mapping[str, StoredTensor], quantize: str | None) -> Counter[str]:
    sizes = {name: tensor.bytes for name, tensor in tensors.items()}
    if quantize:
        for name, recipe in recipes_for(model, tensors, int(quantize.removeprefix("int"))).items():
            shape = (model.vocab_size, model.hidden_size) if name == HEAD else tensors[name].shape
            sizes[name] = rounded_bytes(shape, recipe.bits)
    modules = dict(model.named_modules())
    owned = Counter[str]()
    for name, size in sizes.items():
        path = owner_of(name, modules)
        owner = modules[path]
        is_rounded = quantize and isinstance(owner, Dense) and owner.min_bits == 8 and name.endswith(".weight")
        owned[path] += rounded_bytes(tensors[name].shape, 8) if is_rounded else size
    return owned


def _task(report: dict[str, Any]) -> str:
    if not (pooling := report["pooling"]):
        return str(report["task"])
    states = "mean of the tokens" if pooling["mode"] == "mean" else f"{pooling['mode']} token"
    projected = "".join(f", projected to {dense['out_features']} numbers" for dense in pooling["dense"][-1:])
    cut = f", cut to {pooling['dimensions']} numbers" if pooling["dimensions"] else ""
    return f"embed, by the {states}{projected}{', normalized' if pooling['normalize'] else ''}{cut}"


def _context(report: dict[str, Any]) -> str:
    longest = report["context_length"]
    if longest is None:
        return "not declared"
    fitting = report["fitting_context_length"]
    return f"{longest:,} tokens" + (f", of which {fitting:,} fit the memory" if fitting < longest else "")


def _width(report: dict[str, Any]) -> int:
    pooling = report["pooling"]
    projected = [dense["out_features"] for dense in pooling["dense"]]
    return int(pooling["dimensions"] or [report["hidden_size"], *projected][-1])


def describe(report: dict[str, Any]) -> str:
    """The report, as text."""
    command = f"\n\n`atom serve` would run:\n{report['command']}" if report.get("command") else ""
    if "pipeline" in report:
        return inspect_pipeline.describe(report) + command
    stored = ", ".join(f"{format_bytes(size)} of {dtype}" for dtype, size in report["bytes_by_dtype"].items())
    rounding = f", rounded to {report['quantize']} on load" if report["quantize"] else ""
    path = ", on the Transformers back end if it passes the checks as it loads" if report["general"] else ""
    summary = {
        "Loads": f"yes, as {report['architecture']} in {' and '.join(report['hosts'])}{path}",
        **({"File": report["file"]} if report["file"] else {}),
        "Task": _task(report),
        "Format": f"{report['format']}{rounding}, run in {report['served_dtype']}",
        "Context": _context(report),
        **({"Width": f"{_width(report):,} numbers in an embedding"} if report["pooling"] else {}),
        "Parameters": f"{report['parameters']:,}",
        "Stored": f"{stored}, in {report['tensors']:,} tensors ({report['skipped_tensors']:,} skipped)",
        "Memory": f"room for {format_bytes(report['room_bytes'])} of weights. {_RESIDENCY[report['residency']]}",
        "In all": f"about {format_bytes(report['total_bytes'])}, with a host and one request of full length",
    }
    heading = "TP", "Weights per rank", "Cache per token and rank", "State per request and rank"
    rows = ((tp, *map(format_bytes, sizes)) for tp, *sizes in map(dict.values, report["per_rank"]))
    return f"{text.fields(summary)}\n\n{text.table(heading, rows)}{command}"
