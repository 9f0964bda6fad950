"""Where the runner's sampling is wrapped rather than replaced."""

import functools
import inspect
from typing import Any

from atom_vllm import failures
from atom_vllm.runner_ops import drafts, sampling

_signature = functools.cache(inspect.signature)


def verify(original: Any, target_logits: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps vLLM's rejection sampling, and never calls it."""
    # The second parameter, which ATOM has no use for, differs in name between versions.
    given = _signature(original).bind(target_logits, *args, **kwargs).arguments
    sampled, counts = drafts.verify(
        target_logits,
        input_ids=given["draft_sampled"],
        cu_num_logits=given["cu_num_logits"],
        positions=given["pos"],
        rows=given["idx_mapping"],
        temperatures=given["temperature"],
        seeds=given["seed"],
        max_drafts=given["num_speculative_steps"],
    )
    failures.note_choice(target_logits[given["cu_num_logits"][:-1]], sampled[:, 0])
    return sampled, counts


def sample_plainly(
    sample: Any,
    sampler: Any,
    logits: Any,
    expanded_idx_mapping: Any,
    idx_mapping: Any,
    idx_mapping_np: Any,
    pos: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The weights have just flushed every cache, so each of vLLM's checks for unused parameters is slow."""
    if sampler.needs_logits_processing[idx_mapping_np].any():
        return sample(sampler, logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *args, **kwargs)
    states = sampler.sampling_states
    tokens = sampling.sample(
        logits,
        expanded_idx_mapping,
        states.temperature.gpu,
        states.seeds.gpu,
        pos,
        apply_temperature=False,
        is_drafting=False,
    )
    return tokens, logits
