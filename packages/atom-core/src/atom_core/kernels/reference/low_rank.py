"""LoRA's update of a matmul."""

from collections.abc import Iterable

from torch import Tensor

from atom_core.kernels.arguments import LowRank


def add_low_rank(out: Tensor, x: Tensor, token_loras: Tensor, updates: Iterable[LowRank]) -> None:
    """`Kernels.add_low_rank`."""
    for update in updates:
        tokens = token_loras == update.lora
        outputs = out.narrow(1, update.first_output, update.up.shape[1])
        total = outputs[tokens] + x[tokens].float() @ update.down.float().T * update.scale @ update.up.float()
        if update.gains is not None and update.offsets is not None:
            total = total * update.gains + update.offsets
        outputs[tokens] = total.to(out.dtype)
