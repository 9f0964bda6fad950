"""The sampler's ops, in csrc/decoding/."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from atom_core.kernels.cpu import native
from atom_core.kernels.sampling import Rules, SamplingKernels, SamplingPlan
from atom_core.runtime.sampling import Logprobs, Sampling, ThinkingBudget

_NO_BUDGET = ThinkingBudget(-1, (), (), ())


@dataclass(eq=False)
class _CpuRules(Rules):
    handle: native.Handle


class _CpuPlan(SamplingPlan):
    def __init__(self, library: native.Library) -> None:
        self.handle = library.create("sampling_plan")

    def update(self, rows: Sequence[Rules]) -> None:
        if rows == self.rows:
            return
        handles = [rules.handle for rules in rows if isinstance(rules, _CpuRules)]
        library = self.handle.library
        if len(handles) < len(rows) or any(handle.library is not library for handle in handles):
            raise ValueError("These rules were made by another back end.")
        library.call("update_sampling_plan", self.handle, [handle.pointer for handle in handles], len(handles))
        super().update(list(rows))


class CpuSampling(SamplingKernels):
    """One thread takes each row, so the count of threads changes no token."""

    def __init__(self, library: native.Library, run: Callable[..., None]) -> None:
        self._library = library
        self._run = run

    def rules(self, sampling: Sampling, token_ids: Tensor, num_prompt_tokens: int) -> Rules:
        handle = self._library.create("sampling_rules", _as_record(sampling), token_ids, num_prompt_tokens)
        return _CpuRules(sampling, token_ids, num_prompt_tokens, handle)

    def new_plan(self) -> SamplingPlan:
        return _CpuPlan(self._library)

    def apply_rules(
        self,
        tokens: Tensor,
        scores: Tensor,
        plan: SamplingPlan,
        lengths: Tensor,
        masks: Tensor | None = None,
        banned: Tensor | None = None,
        raw: Tensor | None = None,
    ) -> None:
        self._run("apply_rules", tokens, scores, self._handle(plan), lengths, masks, banned, raw)

    def choose(
        self, tokens: Tensor, scores: Tensor, plan: SamplingPlan, lengths: Tensor, tempered: Tensor | None = None
    ) -> None:
        self._run("choose", tokens, scores, self._handle(plan), lengths, tempered)

    def logprobs(self, out: Logprobs, scores: Tensor, tokens: Tensor, asked: Tensor, as_logits: bool = False) -> None:
        self._run("logprobs", out, scores, tokens, asked, as_logits)

    def _handle(self, plan: SamplingPlan) -> native.Handle:
        if isinstance(plan, _CpuPlan) and plan.handle.library is self._library:
            return plan.handle
        raise ValueError("This plan was made by another back end.")


def _as_record(sampling: Sampling) -> Any:
    """With the fields of atom.h's AtomSampling."""
    budget = sampling.thinking_budget or _NO_BUDGET
    lists = {
        "allowed_tokens": sampling.allowed_tokens,
        "biased_tokens": list(sampling.logit_bias),
        "stop_tokens": sampling.stop_tokens,
        "bad_word_tokens": list(chain.from_iterable(sampling.bad_words)),
        "bad_word_ends": list(accumulate(map(len, sampling.bad_words))),
        "opening": budget.opening,
        "natural_end": budget.natural_end,
        "closing": budget.closing,
    }
    counts = {"min_tokens": sampling.min_tokens, "top_k": sampling.top_k, "thinking_tokens": budget.num_tokens}
    fields: dict[str, Any] = {name: _clamped(count) for name, count in counts.items()}
    fields |= {name: torch.tensor(list(map(_clamped, values))) if values else None for name, values in lists.items()}
    biases = list(sampling.logit_bias.values())
    fields["biases"] = torch.tensor(biases, dtype=torch.float32) if biases else None
    fields["seed"] = sampling.seed % 2**64
    return SimpleNamespace(**vars(sampling) | fields)


def _clamped(number: int) -> int:
    """A count or an id this large means the same as any larger one."""
    return max(-1, min(int(number), 2**62))
