"""SGLang's sampler with the core's draw, which honours seeds, sorts no vocabulary and compiles nothing."""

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
        for row, scores in enumerate(probs.log().numpy()):
            if top_ks[row] == 1:  # which is how SGLang says greedy
                tokens.append(int(scores.argmax()))
                continue
            # Unlike vLLM, SGLang measures top_p against the whole distribution, so that cut comes first.
            sampling.keep_top_p(scores, top_ps[row])
            sampling.keep_top_k(scores, top_ks[row])
            sampling.keep_min_p(scores, min_ps[row])
            tokens.append(sampling.draw(scores, int(seeds[row]), int(positions[row])))
        return torch.tensor(tokens, dtype=torch.int32), None
