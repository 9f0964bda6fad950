"""SGLang's sampler with the core's draw, which honours seeds, sorts no vocabulary and compiles nothing."""

import copy
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler
from torch import Tensor

from atom_core.hosting import sampling
from atom_sglang import compat


class AtomSampler(Sampler):
    """Replaces only the draw. SGLang still applies penalties and temperature, and reports logprobs."""

    def _sample_from_probs(
        self, probs: Tensor, sampling_info: Any, positions: Tensor, simple_sampling_case: bool
    ) -> tuple[Tensor, None]:
        seeds = compat.seeds(sampling_info)
        if seeds is None:
            # Every rank's generator has the same seed, so they agree on these.
            seeds = torch.randint(2**62, (len(probs),))
        tokens = []
        top_ks = sampling_info.top_ks.tolist()
        top_ps = sampling_info.top_ps.tolist()
        min_ps = sampling_info.min_ps.tolist()
        for row, probabilities in enumerate(probs):
            scores = probabilities.log().numpy()
            if top_ks[row] == 1:  # which is how SGLang says greedy
                tokens.append(int(scores.argmax()))
                continue
            # Unlike vLLM, SGLang measures top_p against the whole distribution, so that cut comes first.
            sampling.keep_top_p(scores, top_ps[row])
            sampling.keep_top_k(scores, top_ks[row])
            sampling.keep_min_p(scores, min_ps[row])
            tokens.append(sampling.draw(scores, int(seeds[row]), int(positions[row])))
        return torch.tensor(tokens, dtype=torch.int32), None


def vary_seeds(send: Any, manager: Any, tokenized_obj: Any) -> Any:
    """The `n` samples of a prompt share one set of parameters, and with one seed they would all be alike."""
    shared = tokenized_obj.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        tokenized_obj.sampling_params = copy.copy(shared)
        shared.sampling_seed = (shared.sampling_seed + 1) % 2**63
    return send(manager, tokenized_obj)


def with_seeds(from_schedule_batch: Any, cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang ignores a request's seed unless its batch-invariant GPU kernels are on."""
    info = from_schedule_batch(cls, batch, *args, **kwargs)
    # Every rank's generator has the same seed, so they agree on the draws of requests that bring none.
    info.sampling_seed = torch.randint(2**62, (len(batch.reqs),))
    for row, request in enumerate(batch.reqs):
        if request.sampling_params.sampling_seed is not None:
            info.sampling_seed[row] = request.sampling_params.sampling_seed
    return info


def any_row_with_seed(original: Any, has_seed: Any, top_ks: Any) -> bool:
    """SGLang ignores seeds under speculation, for the sake of its own draft graphs."""
    return bool((has_seed & (top_ks > 1)).any())
