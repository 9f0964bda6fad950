"""Everything that differs between the supported versions of SGLang."""

import copy
import dataclasses
import functools
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

if TYPE_CHECKING:
    from torch import Tensor

SUPPORTED = SpecifierSet(">=0.5.23,<1.1")

# Options, request fields and methods that ATOM refuses, and that only some versions have.
_ONLY_BEFORE_1_0 = frozenset({"enable_pdmux", "smg_grpc_mode"})
_ONLY_SINCE_1_0 = frozenset(
    {
        "bidir_prefix_len",
        "checkpoint_prepare",
        "checkpoint_prepare_on_startup",
        "checkpoint_restore",
        "cp_kv_layout",
        "cuda_graph_persistence",
        "decision_layout",
        "dense_dwdp_size",
        "enable_dsa_fp4_indexer",
        "enable_flashindexer",
        "enable_flashmla_prefill_token_packing",
        "enable_fp4_indexer",
        "enable_hi_engram",
        "enable_prefill_weight_versions",
        "encoder_handoff",
        "engram_config",
        "indexer_kv_cache_dtype",
        "inkling2_loop_num_passes",
        "inkling2_loop_share_cache",
        "lm_head_vp_size",
        "moe_ascend_ops_config",
        "paged_experts_enable_disk",
        "plugin_weight_update",
        "shared_experts_dwdp_size",
        "training_free_loop",
        "update_cache_linker",
    }
)


def check_version() -> None:
    """Raise unless the installed SGLang is a supported one."""
    if not SUPPORTED.contains(version("sglang"), prereleases=True):
        raise RuntimeError(
            f"atom-sglang supports SGLang {SUPPORTED}, but {version('sglang')} is installed. "
            "Install a supported version, or set ATOM_DISABLE_SGLANG_PLUGIN=1."
        )


@functools.cache
def before_1_0() -> bool:
    """Whether SGLang needs the patches for its older versions."""
    return Version(version("sglang")).major < 1


def present(*names: str) -> list[str]:
    """Those of the refused names that this version must have."""
    absent = _ONLY_SINCE_1_0 if before_1_0() else _ONLY_BEFORE_1_0
    return [name for name in names if name not in absent]


def replicas(args: Any) -> int:
    """How many whole copies of the model are asked for."""
    return 1 if before_1_0() and args.enable_dp_attention else int(args.dp_size)


def attention_dp_size(args: Any) -> int:
    """Before 1.0 this could also be given as --dp-size with --enable-dp-attention."""
    return int(max(args.attn_dp_size, args.dp_size // replicas(args)))


def forbids_normalizing(args: Any) -> bool:
    """Whether the user wants embeddings as they are pooled."""
    return not before_1_0() and bool(args.disable_normalize_embedding)


def forget_cache_layout(model_config: Any) -> None:
    """Clears what SGLang inferred about a model's caches from its name."""
    if before_1_0():
        model_config.is_deepseek_v4_arch = False
    else:
        model_config.is_compressed_kv_arch = False
        model_config.is_layer_types_hybrid_swa = False


def seeds(sampling_info: Any) -> "Tensor | None":
    """A seed for each row. Since 1.0 it is None if no request brought one."""
    found: Tensor | None = sampling_info.sampling_seed if before_1_0() else sampling_info.sampling_seeds
    return found


def apply_custom_processors(sampler: Any, logits: "Tensor", sampling_info: Any) -> Any:
    """Before 1.0 the sampler runs them itself. Returns the sampling info for what is left to do."""
    if not (before_1_0() and sampling_info.has_custom_logit_processor):
        return sampling_info
    sampler._preprocess_logits(logits, sampling_info)
    return dataclasses.replace(sampling_info, has_custom_logit_processor=False)


def prompt_continues(request: Any, batch: Any) -> bool:
    """Whether `batch` ran a chunk of the request's prompt other than the last."""
    return bool(request.inflight_middle_chunks > 0 if before_1_0() else request is batch.chunked_req)


def counts_penalties_by_row() -> bool:
    """Before 1.0 SGLang counts one token of every request in each step, and so would miss accepted drafts."""
    return not before_1_0()


class _LivePenalties:
    """Counts the tokens of some rows alone."""

    def __init__(self, penalties: Any, is_live: "Tensor") -> None:
        # The record keeps what it worked out for the depth before.
        self.apply = penalties.for_another_launch().apply
        self.commit = functools.partial(penalties.commit, accept_mask=is_live)


def for_live_rows(sampling_info: Any, is_live: "Tensor") -> Any:
    """For a later depth of a step with drafts. The other rows leave no trace, and none of them is a custom one's."""
    later = copy.copy(sampling_info)
    if before_1_0():
        later.has_custom_logit_processor = False
        return later
    later.penalties = later.penalties and _LivePenalties(later.penalties, is_live)
    later.custom_logit_processors = None
    later.facts = msgspec.structs.replace(later.facts, custom_logit_processor=False)
    return later
