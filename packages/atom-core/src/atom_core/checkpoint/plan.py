"""Pairs a model's parameters with a checkpoint's tensors, and only then touches the weights."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.safetensors import StoredTensor, read_headers
from atom_core.errors import CheckpointError

logger = logging.getLogger(__name__)

_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_NAMED = 5


class Loadable(nn.Module):
    """A model whose parameters have the names and shapes of its checkpoint's tensors."""

    skipped: ClassVar[Sequence[str]] = ()
    """Patterns for the whole names of stored tensors that the model leaves out on purpose."""


@dataclass(frozen=True)
class LoadPlan:
    model: Loadable
    sources: dict[str, StoredTensor]
    """By parameter name."""

    def bind(self, device: torch.device) -> None:
        """On a CPU every tensor is used in place. Other devices get a copy, one tensor at a time."""
        files = MappedFiles()
        for names in _names_by_parameter(self.model):
            views = {stored: files.view(stored) for stored in (self.sources[name] for name in names)}
            first, *others = views.values()
            if not all(torch.equal(first, other) for other in others):
                logger.warning(
                    "config.json ties %s, but the stored tensors differ. Each is used as stored.", " and ".join(names)
                )
            for stored, view in views.items():
                _assign(self.model, (name for name in names if self.sources[name] == stored), view.to(device))


def plan_load(model: Loadable, folder: Path) -> LoadPlan:
    """Reads headers only. Raises CheckpointError for whatever is missing, misshapen or left over."""
    stored = read_headers(folder)
    sources: dict[str, StoredTensor] = {}
    missing, unusable = [], []
    for names in _names_by_parameter(model):
        present = [stored[name] for name in names if name in stored]
        if not present:
            missing.append(names[0])
            continue
        shape = model.get_parameter(names[0]).shape
        for tensor in present:
            if tensor.dtype not in _WEIGHT_DTYPES:
                unusable.append(f"{tensor.name} is {tensor.dtype}, expected float32, bfloat16 or float16")
            elif tensor.shape != shape:
                unusable.append(f"{tensor.name} has shape {list(tensor.shape)}, expected {list(shape)}")
        # A tied parameter may be stored under any of its names.
        sources |= {name: stored.get(name, present[0]) for name in names}

    left_over = [
        name for name in stored if name not in sources and not any(re.fullmatch(skip, name) for skip in model.skipped)
    ]
    problems = {"Missing tensors": missing, "Misshapen tensors": unusable, "Unexpected tensors": left_over}
    if any(problems.values()):
        details = " ".join(f"{kind}: {_some(items)}." for kind, items in problems.items() if items)
        raise CheckpointError(f"The weights in {folder} do not match its config.json. {details}")
    return LoadPlan(model, sources)


def bind_random(model: Loadable, device: torch.device, dtype: torch.dtype) -> None:
    """Seeded stand-ins for the weights, to measure a model without its checkpoint."""
    generator = torch.Generator(device).manual_seed(0)
    for names in _names_by_parameter(model):
        weight = torch.empty(model.get_parameter(names[0]).shape, dtype=dtype, device=device)
        _assign(model, names, weight.uniform_(-0.03, 0.03, generator=generator))


def _names_by_parameter(model: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def _assign(model: nn.Module, names: Iterable[str], weight: Tensor) -> None:
    parameter = nn.Parameter(weight, requires_grad=False)
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)


def _some(items: list[str]) -> str:
    more = f"; and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return "; ".join(items[:_MOST_NAMED]) + more
