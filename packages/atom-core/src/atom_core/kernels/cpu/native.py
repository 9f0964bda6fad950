"""Loads a build of the kernels and calls it. The boundary is plain C, declared in atom.h, so no torch is baked in."""

import functools
import importlib
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import cffi

# Imported before any library is opened, so that the kernels link to the OpenMP runtime that torch brings.
import torch

from atom_core.errors import UnavailableError
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.settings import CPU_ISAS

_DTYPE_NAMES = {
    torch.float32: "ATOM_FLOAT32",
    torch.bfloat16: "ATOM_BFLOAT16",
    torch.float16: "ATOM_FLOAT16",
    torch.int32: "ATOM_INT32",
    torch.int64: "ATOM_INT64",
    torch.uint8: "ATOM_UINT8",
    torch.int8: "ATOM_INT8",
    torch.float8_e4m3fn: "ATOM_FLOAT8",
}
_MAX_RANK = 4
_ERRORS = {"ATOM_ERROR_ARGUMENT": ValueError, "ATOM_ERROR_MEMORY": MemoryError, "ATOM_ERROR_RUNTIME": RuntimeError}


@functools.cache
def _ffi() -> cffi.FFI:
    ffi = cffi.FFI()
    ffi.cdef(resources.files(__package__).joinpath("atom.h").read_text())
    return ffi


class Handle:
    """Owns a native object, and keeps alive everything that it points to."""

    def __init__(self, library: "Library", pointer: Any, arguments: Sequence[object]) -> None:
        self.pointer = _ffi().gc(pointer, library.functions.atom_release)
        self.library = library
        self._arguments = arguments


class Program:
    """Ops to run in order, inside one parallel region."""

    def __init__(self, ops: Sequence[Handle]) -> None:
        self.ops = ops
        self.pointers = _ffi().new("AtomObject*[]", [op.pointer for op in ops])


class Phase(NamedTuple):
    """The seconds that each piece of a phase took on one thread."""

    leader: float
    """What the leader did alone, since the phase before."""
    prologue: list[float]
    items: list[float]


class LedgerEntry(NamedTuple):
    """One phase on the real threads."""

    name: str
    bytes: int
    """Of weights and caches."""
    seconds: float
    """With the leader's work before it."""
    leader_seconds: float


class Library:
    """One build of the kernels. Arguments are converted to the types that atom.h declares, or refused."""

    def __init__(self, path: Path) -> None:
        try:
            self.functions: Any = _ffi().dlopen(str(path))
        except OSError as error:
            raise UnavailableError(f"the CPU kernels did not load: {error}") from error
        self._dtypes = {dtype: self.constant(name) for dtype, name in _DTYPE_NAMES.items()}
        self._encodings: dict[Encoding, Any] = {}
        self._absent = _ffi().new("AtomTensor*")[0]
        os.register_at_fork(before=self.functions.atom_stop_threads)

    def constant(self, name: str) -> int:
        """A member of one of the header's enums."""
        try:
            return int(getattr(self.functions, name))
        except AttributeError:
            raise ValueError(f"The CPU kernels do not know {name}.") from None

    def has(self, name: str) -> bool:
        """Whether atom.h declares `atom_<name>`, and this build defines it."""
        return hasattr(self.functions, f"atom_{name}")

    def call(self, name: str, *arguments: object) -> Any:
        """Calls `atom_<name>`, and raises its error if it fails."""
        function = getattr(self.functions, f"atom_{name}")
        parameters = _ffi().typeof(function).args
        if len(arguments) != len(parameters):
            raise TypeError(f"atom.h gives atom_{name} {len(parameters)} arguments, but it got {len(arguments)}.")
        result = function(*(self._convert(*pair) for pair in zip(arguments, parameters, strict=True)))
        if not result:
            raise self._error(f"{name}: ")
        return result

    def create(self, name: str, *arguments: object) -> Handle:
        """An op, a plan or a table."""
        return Handle(self, self.call(name, *arguments), arguments)

    def packed_size(self, matrix: object) -> int:
        size = _ffi().new("int64_t*")
        self.call("packed_size", matrix, size)
        return int(size[0])

    def run(self, program: Program, team_size: int, threads: int) -> None:
        if not self.functions.atom_run(program.pointers, len(program.ops), team_size, threads):
            raise self._error()

    def profile(self, program: Program, team_size: int, threads: int) -> list[LedgerEntry]:
        """As `run`, with an account of each phase."""
        profile = _ffi().new("AtomProfile*")
        if not self.functions.atom_profile(program.pointers, len(program.ops), team_size, threads, profile):
            raise self._error()
        return [
            LedgerEntry(
                _ffi().string(one.name).decode(), one.bytes, one.leader_seconds + one.seconds, one.leader_seconds
            )
            for one in (profile.entries[0 : profile.count] if profile.count else ())
        ]

    def trace(self, program: Program, threads: int) -> list[Phase]:
        """Runs on one thread, with the work divided as for `threads`."""
        trace = _ffi().new("AtomTrace*")
        if not self.functions.atom_trace(program.pointers, len(program.ops), threads, trace):
            raise self._error()
        phases: list[Phase] = []
        for timing in trace.timings[0 : trace.count] if trace.count else ():
            if timing.piece == self.functions.ATOM_PIECE_LEADER:
                phases.append(Phase(timing.seconds, [], []))
            elif timing.piece == self.functions.ATOM_PIECE_PROLOGUE:
                phases[-1].prologue.append(timing.seconds)
            else:
                phases[-1].items.append(timing.seconds)
        return phases

    def _error(self, prefix: str = "") -> Exception:
        kind = _ERRORS[_ffi().string(_ffi().cast("AtomErrorKind", self.functions.atom_error_kind()))]
        return kind(prefix + _ffi().string(self.functions.atom_error()).decode())

    def _convert(self, value: Any, c_type: Any) -> Any:
        """A record fills a struct by the names of its fields, and a name or an Enum stands for an enum's member."""
        match c_type.kind:
            case "struct" if c_type.cname == "AtomTensor":
                return self._describe(value)
            case "struct" if c_type.cname == "AtomEncoding":
                return self._describe_encoding(value)
            case "struct":
                return {name: self._convert(getattr(value, name), field.type) for name, field in c_type.fields}
            case "enum":
                member = value if isinstance(value, str) else value.name
                return self.constant(f"ATOM_{c_type.cname.removeprefix('Atom')}_{member}".upper())
            case "pointer" if value is None:
                return _ffi().NULL
            case "pointer" if c_type.item.cname == "AtomObject":
                return value.pointer
            case "pointer" if c_type.item.cname == "double":
                return _ffi().from_buffer("double[]", value)
            case "pointer" if c_type.item.kind == "struct":
                return [self._convert(item, c_type.item) for item in value]
            case _:
                return value

    def _describe_encoding(self, encoding: Encoding) -> Any:
        if encoding not in self._encodings:
            spec = encoding_spec(encoding)
            fields = {
                "name": encoding.name.encode(),
                "number_format": self._convert(spec.number_format, _ffi().typeof("AtomNumber")),
                "bits": spec.bits,
                "offset": spec.offset,
                "levels": spec.levels,
            }
            self._encodings[encoding] = _ffi().new("AtomEncoding*", fields)[0]
        return self._encodings[encoding]

    def _describe(self, tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return self._absent
        dtype = tensor.dtype
        shape = tensor.shape
        if not tensor.is_cpu or dtype not in self._dtypes or len(shape) > _MAX_RANK:
            raise ValueError(f"The CPU kernels cannot take a {len(shape)}-D {dtype} tensor on {tensor.device}.")
        fields = {
            "data": _ffi().cast("char*", tensor.data_ptr()),
            "dtype": self._dtypes[dtype],
            "item_size": dtype.itemsize,
            "rank": len(shape),
            "shape": shape,
            "stride": tensor.stride(),
        }
        # cffi clears what a dict leaves out only in memory of its own.
        return _ffi().new("AtomTensor*", fields)[0]


class MappingGuard:
    """Until `end`, a read of this memory past the end of its file gives zeros in place of SIGBUS."""

    def __init__(self, address: int, size: int) -> None:
        self._functions = library("portable").functions
        self._guard = self._functions.atom_guard_mapping(address, size)

    @property
    def has_faulted(self) -> bool:
        return bool(self._functions.atom_mapping_has_faulted(self._guard))

    def end(self) -> None:
        self._functions.atom_unguard_mapping(self._guard)


@functools.cache
def library(isa: str) -> Library:
    """The build for one of CPU_ISAS."""
    return Library(library_path(isa))


def library_path(isa: str) -> Path:
    """The file of that build."""
    # An editable install has two folders for this package: the sources and the built files.
    for folder in importlib.import_module(__package__).__path__:
        if (path := Path(folder, f"libatom_{isa}.so")).is_file():
            return path
    raise UnavailableError(f"this install of atom-core has no libatom_{isa}.so")


def runnable_isas() -> list[str]:
    """The instruction sets of this CPU, best first."""
    return [isa for isa in CPU_ISAS if library("portable").functions.atom_cpu_runs(isa.encode())]
