"""What a checkpoint is and what it needs, from its headers alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from atom_core import registry
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.safetensors import StoredTensor, headers_without_weights
from atom_core.cli import text
from atom_core.errors import NoTowerError, UnsupportedError
from atom_core.layers.causal_lm import CausalLM
from atom_core.parallel.groups import Groups
from atom_core.standalone.runner import declared_dtype

_MAX_RANKS = 64


def examine(name: str) -> dict[str, Any]:
    """The report. Raises CheckpointError if the model would not load."""
    folder = locate(name, weights=False)
    config = Config.read(folder)
    row = registry.find(config.architectures)
    dtype = declared_dtype(config)
    layouts = []
    backbone = Backbone(device=None)
    model = backbone.build(config, dtype)
    stored = headers_without_weights(name)
    try:
        plan = plan_load(model, folder, stored)
    except NoTowerError:
        backbone = replace(backbone, images=False)
        model = backbone.build(config, dtype)
        plan = plan_load(model, folder, stored)
    owned = _bytes_by_module(model, plan.tensors)
    for ranks in range(1, _MAX_RANKS + 1):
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
                "state_bytes_per_request": sum(spec.row_bytes for spec in specs if spec.kind == "state"),
            }
        )
    by_dtype: Counter[str] = Counter()
    for tensor in stored.values():
        by_dtype[str(tensor.dtype).removeprefix("torch.")] += tensor.bytes
    return {
        "loads": True,
        "architecture": row.name,
        "hosts": row.hosts,
        "format": model.weight_format.name,
        "dtype": str(dtype).removeprefix("torch."),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "tensors": len(stored),
        "skipped_tensors": len(stored) - len(plan.tensors),
        "bytes_by_dtype": dict(by_dtype.most_common()),
        "per_rank": layouts,
    }


def _bytes_by_module(model: CausalLM, tensors: Mapping[str, StoredTensor]) -> Counter[str]:
    modules = dict(model.named_modules())
    owned = Counter[str]()
    for path, tensor in tensors.items():
        while path not in modules:
            path = path.rpartition(".")[0]
        owned[path] += tensor.bytes
    return owned


def describe(report: dict[str, Any]) -> str:
    """The report, as text."""
    stored = ", ".join(f"{text.size(size)} of {dtype}" for dtype, size in report["bytes_by_dtype"].items())
    summary = {
        "Loads": f"yes, as {report['architecture']} in {' and '.join(report['hosts'])}",
        "Format": f"{report['format']}, run in {report['dtype']}",
        "Parameters": f"{report['parameters']:,}",
        "Stored": f"{stored}, in {report['tensors']:,} tensors ({report['skipped_tensors']:,} skipped)",
    }
    heading = "TP", "Weights per rank", "Cache per token and rank", "State per request and rank"
    rows = ((tp, *map(text.size, sizes)) for tp, *sizes in map(dict.values, report["per_rank"]))
    return f"{text.fields(summary)}\n\n{text.table(heading, rows)}"
