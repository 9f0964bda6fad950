"""What the LoRA adapters of a step ask of a layer. A token with none keeps the bits of a step with none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from atom_core.kernels.arguments import LowRank
from atom_core.layers.context import Context
from atom_core.runtime.lora import Lora, LoraRun, Replacement


@contextmanager
def using_loras(context: Context, runs: Sequence[LoraRun], num_tokens: int) -> Iterator[tuple[Lora, ...]]:
    """Inside this, layers apply these to their rows. Gives them in an order that does not depend on the requests'."""
    loras = tuple(sorted({run.lora for run in runs if run.lora}, key=id))
    if loras:
        token_loras = context.buffers.token_loras(num_tokens).fill_(-1).numpy()
        start = 0
        for lora, count in runs:
            if lora:
                token_loras[start : start + count] = loras.index(lora)
            start += count
    earlier = context.loras
    context.loras = loras
    try:
        yield loras
    finally:
        context.loras = earlier


def narrow_loras(context: Context, num_tokens: int, wanted: Tensor) -> None:
    """For the rest of the step, layers get only the rows of the wanted tokens."""
    if not context.loras:
        return
    token_loras = context.buffers.token_loras(num_tokens)

    def narrow() -> None:
        token_loras[: len(wanted)] = token_loras[wanted]

    context.kernels.call(narrow)


def low_rank_updates(context: Context, layer: nn.Module, first_output: int = 0) -> list[LowRank]:
    """Those of a layer whose outputs start at `first_output` among an op's."""
    return [
        LowRank(own.down, own.up, own.scale, index, first_output + own.first_output, own.gains, own.offsets)
        for index, lora in enumerate(context.loras)
        for own in lora.factors.get(layer, ())
    ]


def replacements(context: Context, layer: nn.Module) -> list[tuple[int, Replacement]]:
    """Each with the index of its LoRA."""
    return [(index, lora.replacements[layer]) for index, lora in enumerate(context.loras) if layer in lora.replacements]


def take_result(context: Context, out: Tensor, result: Tensor, lora: int) -> None:
    """That LoRA's tokens take their rows of `result`, which may have heads."""
    if not out[:1].is_contiguous():  # something else lies between its heads
        for head, own_result in zip(out.unbind(1), result.unbind(1), strict=True):
            take_result(context, head, own_result, lora)
        return
    shape = (len(out), out.shape[1:].numel())
    context.kernels.replace_rows(out.view(shape), result.view(shape), context.buffers.token_loras(len(out)), lora)
