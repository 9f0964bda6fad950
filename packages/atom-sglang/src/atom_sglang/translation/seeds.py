"""Honours a request's seed, which SGLang does only in some releases and modes."""

import copy
from typing import Any

import torch


def seed_of(sampling_params: Any) -> int:
    """Every rank's generator has the same seed, so they agree on that of a request which brings none."""
    given: int | None = sampling_params.sampling_seed
    return int(torch.randint(2**62, ())) if given is None else given


def vary_seeds(send: Any, manager: Any, tokenized_obj: Any) -> Any:
    """The `n` samples of a prompt share one set of parameters, and with one seed they would all be alike."""
    shared = tokenized_obj.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        tokenized_obj.sampling_params = copy.copy(shared)
        shared.sampling_seed = (shared.sampling_seed + 1) % 2**63
    return send(manager, tokenized_obj)


def any_row_with_seed(original: Any, has_seed: Any, top_ks: Any) -> bool:
    """SGLang ignores seeds under speculation, for the sake of its own draft graphs."""
    return bool((has_seed & (top_ks > 1)).any())
