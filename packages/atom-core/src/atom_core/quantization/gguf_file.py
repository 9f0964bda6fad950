"""Writes a GGUF file in IQ4_NL or Q8_0, with the metadata and the tensor names of its source."""

from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from atom_core.checkpoint.gguf.header import TensorInfo, read_header
from atom_core.checkpoint.gguf.tensors import read_tensors
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.safetensors import DerivedTensor, StoredTensor
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import GROUP
from atom_core.progress import Progress
from atom_core.quantization.rounded import EMBEDDINGS, Recipe, rounded_bytes
from atom_core.quantization.rounder import Rounded, Rounder
from atom_core.quantization.source import Source

_TYPES = {4: gguf.GGMLQuantizationType.IQ4_NL, 8: gguf.GGMLQuantizationType.Q8_0}
_FILE_TYPES = {4: gguf.LlamaFileType.MOSTLY_IQ4_NL, 8: gguf.LlamaFileType.MOSTLY_Q8_0}
# The reader's own fields, and the keys that describe the old file and not the model.
_NOT_COPIED = (
    "GGUF.",
    "split.",
    "general.architecture",
    "general.alignment",
    "general.file_type",
    "general.quantization_version",
)


class GgufWriter:
    """The embeddings get 8 bits, since they often are the output layer too. The parts of a split file become one."""

    four_bits = Encoding.NONLINEAR4
    scale_dtype = torch.float16
    warnings = ()

    def __init__(self, source: Source) -> None:
        assert source.gguf
        self._source = source
        self._header = read_header(source.gguf)
        recipes = source.recipes | {EMBEDDINGS: Recipe(bits=8)}
        self.wanted = {name: recipe for name, recipe in recipes.items() if name in source.tensors}
        # ATOM may know one tensor of the file as several, such as an expert each. They must all get one type.
        self._pieces: dict[str, list[str]] = defaultdict(list)
        for name, tensor in sorted(source.tensors.items(), key=lambda item: item[1].offset):
            self._pieces[tensor.name].append(name)
        self._bits = {name: bits for name, info in self._header.tensors.items() if (bits := self._bits_of(name, info))}
        self.chosen = {piece: self.wanted[piece] for name in self._bits for piece in self._pieces[name]}

    def _bits_of(self, name: str, info: TensorInfo) -> int | None:
        pieces = self._pieces[name]
        if info.shape[-1] % GROUP or not all(piece in self.wanted for piece in pieces):
            return None
        tensors = [self._source.tensors[piece] for piece in pieces]
        is_whole = sum(tensor.bytes for tensor in tensors) == info.bytes
        bits = {self.wanted[piece].bits for piece in pieces}
        return bits.pop() if is_whole and len(bits) == 1 and all(map(_keeps_groups, tensors)) else None

    def write(self, folder: Path, rounder: Rounder, progress: Progress) -> Path:
        """Returns the file, in `folder`."""
        path = folder / "model.gguf"
        writer = gguf.GGUFWriter(path, self._header.get("general.architecture", str))
        try:
            self._write_header(writer)
            self._write_tensors(writer, rounder, progress)
        finally:
            writer.close()
        plan_load(self._source.model, self._source.folder, read_tensors(path))
        return path

    def _write_header(self, writer: gguf.GGUFWriter) -> None:
        # ATOM's own reader has checked the file, but does not keep the values' types.
        for key, field in gguf.GGUFReader(self._header.path).fields.items():
            value = self._header.metadata.get(key)
            if not key.startswith(_NOT_COPIED) and value != []:  # the package cannot write an empty list
                writer.add_key_value(key, value, field.types[0], sub_type=field.types[-1])
        writer.add_file_type(_FILE_TYPES[self._source.bits])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, info in self._header.tensors.items():
            bits = self._bits.get(name)
            kind = _TYPES[bits] if bits else gguf.GGMLQuantizationType[info.kind]
            size = rounded_bytes(info.shape, bits) if bits else info.bytes
            writer.add_tensor_info(name, info.shape, np.dtype(np.float32), size, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def _write_tensors(self, writer: gguf.GGUFWriter, rounder: Rounder, progress: Progress) -> None:
        as_bytes = [
            StoredTensor(name, info.file, info.offset, torch.uint8, (info.bytes,))
            for name, info in self._header.tensors.items()
        ]
        for tensor, content in self._source.read(as_bytes, "Quantizing", progress):
            if tensor.name in self._bits:
                content = torch.cat(
                    [self._blocks_of(piece, tensor, content, rounder) for piece in self._pieces[tensor.name]]
                )
            writer.write_tensor_data(content.numpy())

    def _blocks_of(self, name: str, whole: StoredTensor, content: Tensor, rounder: Rounder) -> Tensor:
        piece = self._source.tensors[name]
        recipe = self.chosen[name]
        values = content.narrow(0, piece.offset - whole.offset, piece.bytes).view(piece.dtype).view(piece.shape)
        # It is rounded in the order that the model uses, which is what calibration saw, and written in the file's.
        blocks = _in_blocks(rounder.round(whole.name, piece.restored(values), recipe), recipe.bits)
        return blocks[_stored_places(piece).argsort()] if piece.restorers else blocks


def _stored_places(tensor: StoredTensor) -> Tensor:
    """Where in the file each group of the restored matrix lies."""
    rows, columns = tensor.shape
    return tensor.restored(torch.arange(rows * columns // GROUP).view(rows, -1)).flatten()


def _keeps_groups(tensor: StoredTensor) -> bool:
    """Whether what the converter did to it leaves each group of weights together."""
    if tensor.restorers:
        try:
            _stored_places(tensor)
        except RuntimeError:  # its columns move in runs that are no whole groups
            return False
    return not isinstance(tensor, DerivedTensor)


def _in_blocks(rounded: Rounded, bits: int) -> Tensor:
    """[blocks, bytes]: a scale, and then its group's codes."""
    codes = rounded.codes.view(rounded.scales.numel(), -1)
    if bits == 8:
        codes = codes ^ 0x80  # signed
    else:
        in_order = torch.stack([codes & 0x0F, codes >> 4], dim=-1).flatten(1)
        first_half, second_half = in_order.chunk(2, dim=1)
        codes = first_half | second_half << 4
    return torch.cat([rounded.scales.view(-1, 1).view(torch.uint8), codes], dim=1)
