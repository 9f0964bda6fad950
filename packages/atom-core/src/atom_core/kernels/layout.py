"""How a back end keeps weights and recurrent state in memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from atom_core.kernels.bits import BitSelection, select_bits
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix, side_by_side


class MemoryLayout:
    """Loading asks it about each matrix. This one computes from the views of the checkpoint as they are."""

    dequantized_dtype = torch.float32
    """For quantized weights that no op can read in their stored form."""
    int4_encoding = Encoding.OFFSET_INT4
    """NONLINEAR4 has less error, so a back end that multiplies it as quickly takes that."""

    def encoding_for(self, bits: int) -> Encoding:
        """What weights are quantized to as they load."""
        return self.int4_encoding if bits == 4 else Encoding.OFFSET_INT8

    def select_bits(self, rows: Tensor, selection: BitSelection) -> Tensor:
        """For a format's reader: new rows of bytes, from rows [count, bytes] on the CPU."""
        return select_bits(rows, selection)

    def copy(self, out: Tensor, weight: Tensor) -> None:
        """Fills a contiguous tensor of the weight's shape and dtype."""
        out.copy_(weight)

    def join(self, parts: Iterable[Matrix]) -> Matrix | None:
        """One matrix for several that meet the same input, or None to keep them apart. Each part is read on demand."""
        return None

    def packed_size(self, matrix: Matrix) -> int:
        """The bytes of this matrix in the back end's own layout, or 0 if it computes from the rows as they are."""
        return 0

    def repack(self, matrix: Matrix) -> None:
        """Fills `matrix.packed`, which has the size that `packed_size` asked for."""
        raise NotImplementedError

    def prepare(self, matrix: Matrix) -> None:
        """Called once for each matrix that a model keeps."""

    def state_view(self, slots: Tensor, num_heads: int, k_head_dim: int, v_head_dim: int) -> Tensor:
        """A host's [slots, size] as the `recurrent_state` of `delta_rule`."""
        return slots.view(len(slots), num_heads, k_head_dim, v_head_dim)


class GpuLayout(MemoryLayout):
    """Joins matrices, since each costs a launch. If it `transposes_state`, a key's channels lie side by side."""

    def __init__(self, transposes_state: bool = False) -> None:
        self.transposes_state = transposes_state

    def join(self, parts: Iterable[Matrix]) -> Matrix | None:
        return side_by_side(list(parts))

    def state_view(self, slots: Tensor, num_heads: int, k_head_dim: int, v_head_dim: int) -> Tensor:
        if self.transposes_state:
            return super().state_view(slots, num_heads, v_head_dim, k_head_dim).mT
        return super().state_view(slots, num_heads, k_head_dim, v_head_dim)
