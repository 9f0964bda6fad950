"""What differs between releases of SGLang. Each function asks what the installed one has, never its number."""

import copy
import dataclasses
import functools
import sys
from typing import TYPE_CHECKING, Any

import msgspec

from atom_core.hosting import patching

if TYPE_CHECKING:
    from torch import Tensor


def is_command() -> bool:
    """Whether this process is SGLang's own command, and no program of the user's."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return "sglang.cli.serve" in sys.modules or bool(main and main.name == "sglang.launch_server")


def replicas(args: Any) -> int:
    """How many whole copies of the model are asked for."""
    return 1 if getattr(args, "enable_dp_attention", False) else int(args.dp_size)


def attention_dp_size(args: Any) -> int:
    """Some releases also take this as --dp-size with --enable-dp-attention."""
    return int(max(args.attn_dp_size, args.dp_size // replicas(args)))


def forbids_normalizing(args: Any) -> bool:
    """Whether the user wants embeddings as they are pooled."""
    return bool(getattr(args, "disable_normalize_embedding", False))


def forget_cache_layout(model_config: Any) -> None:
    """Clears what SGLang inferred about a model's caches from its name. A release reads only some of these."""
    model_config.is_deepseek_v4_arch = False
    model_config.is_compressed_kv_arch = False
    model_config.is_layer_types_hybrid_swa = False


def allow_global_shapes(original: Any, config: Any) -> Any:
    """Some releases read one head_dim of a config that has one for each layer. ATOM takes its shapes from the file."""
    if getattr(config, "is_heterogeneous", False):
        config.allow_global_per_layer_attribute_access = True
    return original(config)


@functools.cache
def samples_by_batch() -> bool:
    """Whether SGLang keeps seeds and penalties with each batch, and not in a pool with a row for each request."""
    return patching.exists("sglang.srt.sampling.penaltylib:BatchedPenalizerOrchestrator")


def sends_without_a_gpu() -> bool:
    """Whether a prefill server can send pages from a CPU. In some releases it pins memory, which needs a driver."""
    return patching.exists("sglang.srt.disaggregation.prefill:async_d2h")


def apply_custom_processors(sampler: Any, logits: "Tensor", sampling_info: Any) -> Any:
    """Runs them now, if the sampler would do that itself. Returns the sampling info for what is left to do."""
    if not getattr(sampling_info, "has_custom_logit_processor", False):
        return sampling_info
    sampler._preprocess_logits(logits, sampling_info)
    return dataclasses.replace(sampling_info, has_custom_logit_processor=False)


def prompt_continues(request: Any, batch: Any) -> bool:
    """Whether `batch` ran a chunk of the request's prompt other than the last."""
    if hasattr(request, "inflight_middle_chunks"):
        return bool(request.inflight_middle_chunks > 0)
    return request is batch.chunked_req


class _LivePenalties:
    """Counts the tokens of some rows alone."""

    def __init__(self, penalties: Any, is_live: "Tensor") -> None:
        # The record keeps what it worked out for the depth before.
        self.apply = penalties.for_another_launch().apply
        self.commit = functools.partial(penalties.commit, accept_mask=is_live)


def for_live_rows(sampling_info: Any, is_live: "Tensor") -> Any:
    """For a later depth of a step with drafts. The other rows leave no trace, and none of them is a custom one's."""
    later = copy.copy(sampling_info)
    if samples_by_batch():
        later.has_custom_logit_processor = False
        return later
    later.penalties = later.penalties and _LivePenalties(later.penalties, is_live)
    later.custom_logit_processors = None
    later.facts = msgspec.structs.replace(later.facts, custom_logit_processor=False)
    return later
