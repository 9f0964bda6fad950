"""Loads a build of the kernels and passes tensors to it. The boundary is plain C, so no torch version is baked in."""

import ctypes
import functools
import importlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Imported before any library is opened, so that the kernels link to the OpenMP runtime that torch brings.
import torch

from atom_core.errors import UnavailableError
from atom_core.kernels.matrix import Matrix

_DTYPES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.uint8: 6,
    torch.int8: 7,
}
_MAX_RANK = 4
# tensor.h's Tensor: address, dtype, item size, rank, then shape and strides, each padded to _MAX_RANK.
_TENSORS = [struct.Struct("4q" + 2 * f"{rank}q{8 * (_MAX_RANK - rank)}x") for rank in range(_MAX_RANK + 1)]
_ABSENT = bytes(_TENSORS[0].size)
_INTEGER = struct.Struct("q")


def _describe(tensor: torch.Tensor | None) -> bytes:
    if tensor is None:
        return _ABSENT
    dtype = tensor.dtype
    shape = tensor.shape
    if not tensor.is_cpu or dtype not in _DTYPES or len(shape) > _MAX_RANK:
        raise ValueError(f"The CPU kernels cannot take a {len(shape)}-D {dtype} tensor on {tensor.device}.")
    return _TENSORS[len(shape)].pack(
        tensor.data_ptr(), _DTYPES[dtype], dtype.itemsize, len(shape), *shape, *tensor.stride()
    )


class Handle:
    """Owns a native object, and keeps alive everything that it points to."""

    def __init__(self, library: "Library", address: int, arguments: Sequence[object]) -> None:
        self.pointer = ctypes.c_void_p(address)
        self.library = library
        self._arguments = arguments

    def __del__(self) -> None:
        self.library.release(self.pointer)


Argument = torch.Tensor | Handle | list[Matrix] | int | float | None


def _marshal(argument: Argument) -> tuple[Any, ...]:
    if argument is None or isinstance(argument, torch.Tensor):
        return (_describe(argument),)
    if isinstance(argument, Handle):
        return (argument.pointer,)
    if isinstance(argument, list):
        fields = (
            _INTEGER.pack(field) if isinstance(field, int) else _describe(field)
            for matrix in argument
            for field in matrix
        )
        return b"".join(fields), ctypes.c_int64(len(argument))
    return (ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument),)


class Library:
    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"the CPU kernels did not load: {error}") from error
        self._library.atom_error.restype = ctypes.c_char_p
        self._library.atom_error_is_memory.restype = ctypes.c_bool
        self.release = self._library.atom_release
        os.register_at_fork(before=self._library.atom_stop_threads)

    def call(self, name: str, *arguments: Argument) -> int:
        return self._call(name, *(value for argument in arguments for value in _marshal(argument)))

    def create(self, name: str, *arguments: Argument) -> Handle:
        return Handle(self, self.call(name, *arguments), arguments)

    def run(self, ops: "Program", threads: int) -> None:
        self._call("run", ops.pointers, ctypes.c_int64(len(ops.pointers)), ctypes.c_int64(threads))

    def cpu_runs(self, isa: str) -> bool:
        question = self._library[f"atom_runs_{isa}"]
        question.restype = ctypes.c_bool
        return bool(question())

    def _call(self, name: str, *values: object) -> int:
        function = getattr(self._library, f"atom_{name}")
        function.restype = ctypes.c_void_p
        address: int | None = function(*values)
        if address is None:
            kind = MemoryError if self._library.atom_error_is_memory() else ValueError
            message = self._library.atom_error().decode()
            raise kind(message if name == "run" else f"{name}: {message}")
        return address


class Program:
    """Ops to run in order, inside one parallel region."""

    def __init__(self, ops: Sequence[Handle]) -> None:
        self._ops = ops
        self.pointers = (ctypes.c_void_p * len(ops))(*(op.pointer for op in ops))


class MappingGuard:
    """Until `end`, a read of this memory past the end of its file gives zeros in place of SIGBUS."""

    def __init__(self, address: int, size: int) -> None:
        portable = library("portable")
        self._library = portable._library
        self._library.atom_mapping_has_faulted.restype = ctypes.c_bool
        self._mapping = ctypes.c_void_p(portable.call("guard_mapping", address, size))

    @property
    def has_faulted(self) -> bool:
        return bool(self._library.atom_mapping_has_faulted(self._mapping))

    def end(self) -> None:
        self._library.atom_unguard_mapping(self._mapping)


@functools.cache
def library(isa: str) -> Library:
    # An editable install has two folders for this package: the sources and the built files.
    for folder in importlib.import_module(__package__).__path__:
        if (path := Path(folder, f"libatom_{isa}.so")).is_file():
            return Library(path)
    raise UnavailableError(f"this install of atom-core has no libatom_{isa}.so")


def runnable_isas() -> list[str]:
    """The instruction sets of this CPU, best first."""
    return [*filter(library("portable").cpu_runs, ("avx512bf16", "avx512", "avx2")), "portable"]
