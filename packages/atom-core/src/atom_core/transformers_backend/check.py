"""The check at load: with every swap made, a model must still give the logits of its untouched self.

Both sides compute in float32 from the loaded weights, before any quantizing. Rounding then hides nothing, so one
tight bound serves every dtype.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from atom_core.comparison import MODEL_TOLERANCE, relative_error
from atom_core.errors import UnsupportedError, cannot_load
from atom_core.kernels.choice import choose_kernels
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.context import Context
from atom_core.runtime.step import PagedBatch, Step
from atom_core.transformers_backend.attention_block import Block
from atom_core.transformers_backend.probes import AttentionLayer
from atom_core.transformers_backend.swaps import ATTENTION, OUTPUT_LAYER, SwappedModel
from atom_core.transformers_backend.widened import in_float32

_TOKENS = 16
# ATOM gets the prompt as several requests of one step, out of order. A convolution, a bias by distance or a position
# that the model counts for itself shows there.
_CHUNKS = (range(15, 16), range(3, 9), range(9, 10), range(3), range(10, 15))
# Even in float32, a near tie may send a token of a large MoE to another expert. A fault shows on every prompt.
_MAX_PROMPTS = 3


@torch.no_grad()
def check_swaps(model: Any, layers: Sequence[AttentionLayer], blocks: Sequence[Block], context: Context) -> None:
    """Raises, naming the first swap that changes the logits. Leaves the model with no swap made."""
    kernels = choose_kernels(context.device, torch.float32)
    exact = replace(context, kernels=kernels, dtype=torch.float32, cache_dtype=torch.float32, max_tokens=_TOKENS)
    caches = [layer.new_cache(exact) for layer in layers]
    swapped = SwappedModel(model, exact, caches, blocks, lambda matrix, min_bits: matrix)
    names = list(swapped.swaps)
    with in_float32(model):
        try:
            for seed in range(_MAX_PROMPTS):
                trial = _Trial(model, swapped, caches, seed)
                if trial.error(names) <= MODEL_TOLERANCE:
                    return
            errors = ((name, trial.error(names[: index + 1])) for index, name in enumerate(names))
            name, error = next((name, error) for name, error in errors if error > MODEL_TOLERANCE)
        finally:
            swapped.apply([])
    raise UnsupportedError(f"with ATOM's {name} it differs from transformers' own logits by {error:.1%}")


class _Trial:
    """One prompt of random tokens, and the untouched model's logits for it."""

    def __init__(self, model: Any, swapped: SwappedModel, caches: Sequence[PagedCache], seed: int) -> None:
        # Half of the vocabulary, since its end may hold special tokens.
        num_ids = max(1, model.config.get_text_config().vocab_size // 2)
        self._model = model
        self._swapped = swapped
        self._token_ids = torch.randint(num_ids, (_TOKENS,), generator=torch.Generator().manual_seed(seed))
        self._step = _shuffled_step(self._token_ids, caches)
        swapped.forget_caches()
        swapped.apply([])
        self._expected = self._as_users_call_it()
        if not self._expected.isfinite().all():
            raise cannot_load("even in transformers and in float32 its logits are not finite, so a weight is damaged")

    def error(self, names: Sequence[str]) -> float:
        """That of the worst token, with these swaps made."""
        swapped = self._swapped
        step = self._step
        swapped.apply(names)
        if OUTPUT_LAYER in names:
            logits = swapped.logits(swapped.hidden_states(step.token_ids, step.positions, step))
        elif ATTENTION in names:
            logits = swapped.logits_in_one_call(step.token_ids, step.positions, step)
        else:
            logits = self._as_users_call_it()[step.positions]
        expected = self._expected[step.positions].double()
        # Some models add a large constant to all logits, which would hide a difference.
        centered = expected - expected.mean(1, keepdim=True)
        return float(relative_error(logits, expected, dim=1, relative_to=centered).max())

    def _as_users_call_it(self) -> Tensor:
        logits: Tensor = self._model(input_ids=self._token_ids[None]).logits[0]
        return logits


def _shuffled_step(token_ids: Tensor, caches: Sequence[PagedCache]) -> Step:
    """Binds one page to each cache. All chunks share it, and a layer writes every key before it reads any."""
    positions = torch.tensor([position for chunk in _CHUNKS for position in chunk])
    batch = PagedBatch(
        query_starts=torch.tensor([0, *accumulate(map(len, _CHUNKS))]),
        context_lens=torch.tensor([chunk.stop for chunk in _CHUNKS]),
        page_table=torch.zeros(len(_CHUNKS), 1, dtype=torch.int64),
        slots=positions,
    )
    plans = {}
    for layer, cache in enumerate(caches):
        spec = cache.spec
        cache.name = str(layer)
        cache.bind(*(torch.zeros(1, _TOKENS, spec.num_kv_heads, width, dtype=spec.dtype) for width in spec.widths))
        plans[cache.name] = cache.new_plan(_TOKENS)
        plans[cache.name].update(batch)
    return Step(token_ids[positions], positions, plans)
