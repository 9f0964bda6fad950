"""Pairs a model's parameters with a checkpoint's tensors, and only then touches the weights.

`plan_load` reads the headers, and has each module claim its tensors. `LoadPlan.bind` maps the files and gives each
module whole views of them. `sharding.py` then cuts those down to this rank's part.
"""

import functools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from atom_core import machine
from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.files import gguf_of, mmproj_of
from atom_core.checkpoint.formats.weight_format import WeightFormat
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.matrices import is_quantized
from atom_core.checkpoint.paging import PagedModule, Pager, shard_within
from atom_core.checkpoint.safetensors import StoredTensor, read_headers
from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import CheckpointError, cannot_load
from atom_core.kernels import features
from atom_core.kernels.choice import host_layout
from atom_core.kernels.interface import FLOAT_DTYPES, Kernels
from atom_core.runtime.budget import room_for_weights
from atom_core.settings import Settings

logger = logging.getLogger(__name__)

Binder = Callable[[Fetch], None]


class Loadable(nn.Module):
    """A model whose parameters have the names and shapes of its unquantized checkpoint's tensors."""

    renames: ClassVar[Mapping[str, str]] = {}
    """Parts of stored names, and what the model calls them. Applied in order. ^ and $ stand for a name's ends."""
    skipped: Sequence[str] = ()
    """Patterns for the whole names of stored tensors that the model leaves out on purpose."""
    kernels: Kernels
    weight_format = WeightFormat()
    weight_bytes = 0
    """This rank's, known once the weights are bound."""
    mapped_weight_bytes = 0
    """The part of those that is not copied out of the files, without any paged experts."""
    pager: Pager | None = None
    """Set if the weights are larger than the memory."""
    files = FileWatch([])
    """The checkpoint's files, for as long as the weights are views of them."""

    def holding_threads(self) -> AbstractContextManager[None]:
        """`Kernels.holding_threads`. A host may put it around a whole step, with its logits."""
        return self.kernels.holding_threads()

    def own_name(self, stored_name: str) -> str:
        """What the model calls a stored tensor."""
        return replace_parts(stored_name, self.renames)

    def droppable_parts(self) -> Mapping[str, CheckpointError]:
        """Modules that a checkpoint may lack altogether, each with the error to raise if it does."""
        return {}

    def foreign_parts(self) -> Mapping[str, CheckpointError]:
        """Patterns for tensors that mark a kind of checkpoint which the model does not take, each with its error."""
        return {}


class SelfLoading(ShardedModule):
    """A module whose weights may be stored in another form than the parameters that it declares."""

    columns: range
    """The inputs that this rank keeps."""

    def claim(self, claims: Claims, path: str) -> Binder | None:
        """Take the module's tensors and return what binds them, or None if they are stored as declared."""
        raise NotImplementedError


class StoredBytes(NamedTuple):
    """The size of a model's weights in its files, over all ranks."""

    total: int = 0
    experts: int = 0
    """The part of them that can be paged."""


@dataclass(frozen=True)
class LoadPlan:
    """A model whose every parameter has been matched with stored tensors. No weight has been read yet."""

    model: Loadable
    tensors: Mapping[str, StoredTensor]
    binders: Sequence[Binder]
    shard_checks: Mapping[str, Callable[[int], None]]
    files: Collection[Path]
    """Those of other pipeline stages too, so that the last one can name the cause of what it is handed."""
    needs: features.Needs
    """What the weights ask of the kernels."""

    @property
    def stored_bytes(self) -> StoredBytes:
        paged = tuple(f"{path}." for path, module in self.model.named_modules() if isinstance(module, PagedModule))
        return StoredBytes(
            total=sum(tensor.bytes for tensor in self.tensors.values()),
            experts=sum(tensor.bytes for name, tensor in self.tensors.items() if name.startswith(paged)),
        )

    def check_shards(self, rank: Loadable) -> None:
        """Raise unless the weight format can be cut for this rank of the same model."""
        for path, check in self.shard_checks.items():
            module = rank.get_submodule(path)
            assert isinstance(module, SelfLoading)
            check(len(module.columns))

    def bind(self, device: torch.device) -> None:
        """On a CPU tensors are used in place. Other devices get a copy of the rank's part, one tensor at a time."""
        features.require(self.model.kernels.features, self.needs)
        watch = FileWatch(self.files)
        files = MappedFiles(watch)
        for binder in self.binders:
            binder(lambda name: files.view(self.tensors[name]))
        on_cpu = device.type == "cpu"
        converter = None if on_cpu else host_layout()
        room = room_for_weights(machine.usable_memory()) if on_cpu else None
        materializer = Materializer(lambda shard: shard.to(device), self.model.kernels, files, converter, room)
        _shard(self.model, materializer, self.stored_bytes.total)
        files.release_neighbours()
        watch.check()
        if on_cpu and (self.model.pager or not Settings.from_environment().huge_pages):
            self.model.files = watch
            watch.make_checksums()


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, from its headers."""
    if file := gguf_of(folder):
        from atom_core.checkpoint.gguf.tensors import read_tensors

        return read_tensors(file, mmproj_of(folder))
    return read_headers(folder)


def plan_load(model: Loadable, folder: Path, stored: Mapping[str, StoredTensor] | None = None) -> LoadPlan:
    """Reads headers only. Raises CheckpointError for whatever is missing, misshapen or left over."""
    claims = Claims(_renamed(stored or stored_tensors(folder), model), model.weight_format)
    _require_parts(model, claims)
    self_loading = ((path, module) for path, module in model.named_modules() if isinstance(module, SelfLoading))
    own_binders = {path: binder for path, module in self_loading if (binder := module.claim(claims, path))}

    binders = list(own_binders.values())
    for aliases in _names_by_parameter(model):
        names = [name for name in aliases if name.rpartition(".")[0] not in own_binders]
        # A tied parameter may be stored under any of its names.
        present = [name for name in names if name in claims.stored] or names[:1]
        for name in present:
            if model.weight_format.is_quantized and is_quantized(claims, name):
                raise cannot_load(
                    f"{name} is quantized, and ATOM reads norms and vision encoders only unquantized",
                    "Quantize the model again with that module left out, or use its unquantized checkpoint.",
                )
            claims.take(name, FLOAT_DTYPES, tuple(model.get_parameter(name).shape))
        if names:
            binders.append(functools.partial(_bind_parameter, model, names, present))

    skipped = re.compile("|".join(model.skipped))
    for name, tensor in claims.stored.items():
        if name not in claims.taken and not skipped.fullmatch(name):
            claims.report("Unexpected tensors", tensor.name)
    if claims.problems():
        raise claims.error()
    taken = {name: claims.stored[name] for name in claims.taken}
    files = {tensor.file for tensor in claims.stored.values()}
    plan = LoadPlan(model, taken, binders, claims.shard_checks, files, claims.needs)
    plan.check_shards(model)
    return plan


def bind_random(model: Loadable, device: torch.device, dtype: torch.dtype) -> None:
    """Seeded, unquantized stand-ins for the weights, to measure a model without its checkpoint."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(shard: Tensor) -> Tensor:
        return torch.empty(shard.shape, dtype=dtype, device=device).uniform_(-0.03, 0.03, generator=generator)

    _shard(model, Materializer(draw, model.kernels))


def _shard(model: Loadable, materializer: Materializer, stored_bytes: int = 0) -> None:
    # Thousands of parallel regions would each end by waiting for a thread, which a busy machine may not be running.
    with model.holding_threads():
        model.pager = shard_within(model, materializer, stored_bytes)
    model.weight_bytes = materializer.bytes + (model.pager.bytes if model.pager else 0)
    model.mapped_weight_bytes = materializer.mapped_bytes


def replace_parts(name: str, renames: Mapping[str, str]) -> str:
    """Applies `renames` in order. ^ and $ stand for the name's ends."""
    marked = f"^{name}$"
    for old, new in renames.items():
        if old in marked:
            marked = f"^{marked.replace(old, new).strip('^$')}$"
    return marked.strip("^$")


def _renamed(stored: Mapping[str, StoredTensor], model: Loadable) -> dict[str, StoredTensor]:
    result: dict[str, StoredTensor] = {}
    for stored_name, tensor in stored.items():
        name = model.own_name(stored_name)
        if result.setdefault(name, tensor) is not tensor:
            raise cannot_load(
                f"one weight is stored twice, as {result[name].name} and as {tensor.name}",
                "Load the model with transformers, and save it to a new folder.",
            )
    return result


def _require_parts(model: Loadable, claims: Claims) -> None:
    """A whole part that is missing, or of another kind, deserves better than a list of its tensors."""
    for pattern, error in model.foreign_parts().items():
        if any(map(re.compile(pattern).fullmatch, claims.stored)):
            raise error
    for part, error in model.droppable_parts().items():
        if not any(name.startswith(f"{part}.") for name in claims.stored):
            raise error


def _bind_parameter(model: nn.Module, names: list[str], present: list[str], fetch: Fetch) -> None:
    first = fetch(present[0])
    _assign(model, names, first)
    for name in present[1:]:
        if not torch.equal(first, other := fetch(name)):
            logger.warning(
                "config.json ties %s and %s, but the stored tensors differ. Each is used as stored.", present[0], name
            )
            _assign(model, [name], other)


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
