"""SGLang's options for speculation, in the core's terms. Whichever algorithm they name, SGLang is told ATOM's own."""

from collections.abc import Callable
from typing import Any

from atom_core.errors import UnsupportedError
from atom_core.hosting.refusals import unknown_speculation
from atom_core.speculation.records import Method, Options
from atom_sglang import compat

ALGORITHM = "ATOM"
_METHODS: dict[str, Method] = {
    "NEXTN": "mtp",
    "EAGLE": "mtp",
    "EAGLE3": "eagle3",
    "STANDALONE": "draft_model",
    "NGRAM": "ngram",
}
_DEFAULT_DRAFTS = 4
_SHORTEST_MATCH = 2


def options_of(server_args: Any) -> Options | None:
    """From the record of what the user gave. It raises for what ATOM does not do."""
    draft = server_args.speculative_draft_model_path
    if server_args.speculative_algorithm is None:
        if draft:
            raise UnsupportedError("ATOM needs a --speculative-algorithm beside --speculative-draft-model-path.")
        return None
    method = _METHODS.get(server_args.speculative_algorithm.upper())
    if method is None:
        raise unknown_speculation(server_args.speculative_algorithm, _METHODS)
    if method in ("mtp", "ngram") and draft not in (None, server_args.model_path):
        raise UnsupportedError(
            f"ATOM does not support {server_args.speculative_algorithm} with a draft checkpoint. "
            "Leave out --speculative-draft-model-path, or use EAGLE3 or STANDALONE."
        )
    if server_args.enable_mixed_chunk:
        raise UnsupportedError("ATOM does not support speculative decoding with --enable-mixed-chunk. Leave it out.")
    if compat.attention_dp_size(server_args) > 1:
        raise UnsupportedError("ATOM does not support speculative decoding under DP attention. Use --tp-size alone.")
    return Options(
        method,
        _max_drafts(server_args, method),
        model=None if method in ("mtp", "ngram") else draft,
        revision=server_args.speculative_draft_model_revision,
        cache_dir=server_args.download_dir,
        shortest_match=min(_SHORTEST_MATCH, server_args.speculative_ngram_max_trie_depth),
        longest_match=server_args.speculative_ngram_max_trie_depth,
    )


def resolutions(options: Options) -> dict[str, Any]:
    """The arguments under which SGLang keeps room for one chain of drafts, and leaves the rest to ATOM's worker."""
    return {
        "speculative_algorithm": ALGORITHM,
        "speculative_draft_model_path": None,
        "speculative_num_steps": options.max_drafts,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": options.max_drafts + 1,
        "speculative_adaptive": False,
        "disable_overlap_schedule": True,
    }


def register(find_worker_class: Callable[[object], type]) -> None:
    """Makes ALGORITHM known to SGLang."""
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_registry import CustomSpecAlgo

    class Algorithm(CustomSpecAlgo):
        """The scheduler asks these of any algorithm, but in some releases only SGLang's own have them."""

        carries_draft_hidden_states = SpeculativeAlgorithm.carries_draft_hidden_states
        create_future_map = SpeculativeAlgorithm.create_future_map
        need_topk = SpeculativeAlgorithm.need_topk

    kind = CustomSpecAlgo if hasattr(CustomSpecAlgo, "create_future_map") else Algorithm
    # Overlap is off all the same. Without this SGLang would warn of it.
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=kind)(find_worker_class)


def _max_drafts(server_args: Any, method: Method) -> int:
    """SGLang counts the token before the drafts among them."""
    steps: int | None = None if method == "ngram" else server_args.speculative_num_steps
    tokens: int | None = server_args.speculative_num_draft_tokens
    if steps is not None:
        return steps
    return _DEFAULT_DRAFTS if tokens is None else tokens - 1
