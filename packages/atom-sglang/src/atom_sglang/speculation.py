"""SGLang's options for speculation, in the core's terms. Whichever algorithm they name, SGLang is told ATOM's own."""

from collections.abc import Callable
from typing import Any

from atom_core.errors import UnsupportedError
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
# Refused with any other value than these. None means that it was left out.
_CHOICES: dict[str, tuple[object, ...]] = {
    "speculative_eagle_topk": (None, 1),
    "speculative_accept_threshold_single": (1.0,),
    "speculative_accept_threshold_acc": (1.0,),
    "speculative_token_map": (None,),
    "speculative_draft_model_quantization": (None, "unquant"),
    "speculative_draft_window_size": (None,),
    "speculative_adaptive_config": (None,),
    "speculative_ngram_external_corpus_path": (None,),
    "enable_multi_layer_eagle": (False,),
}


def options_of(server_args: Any) -> Options | None:
    """From the record of what the user gave. It raises for what ATOM does not do."""
    draft = server_args.speculative_draft_model_path
    if server_args.speculative_algorithm is None:
        if draft:
            raise UnsupportedError("ATOM needs a --speculative-algorithm beside --speculative-draft-model-path.")
        return None
    method = _METHODS.get(server_args.speculative_algorithm.upper())
    if method is None:
        raise UnsupportedError(
            f"ATOM does not support speculative decoding with {server_args.speculative_algorithm}. "
            f"Use {', '.join(_METHODS)}."
        )
    if method in ("mtp", "ngram") and draft not in (None, server_args.model_path):
        raise UnsupportedError(
            f"ATOM does not support {server_args.speculative_algorithm} with a draft checkpoint. "
            "Leave out --speculative-draft-model-path, or use EAGLE3 or STANDALONE."
        )
    _refuse_options(server_args)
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
        "enable_mixed_chunk": False,
    }


def register(find_worker_class: Callable[[object], type]) -> None:
    """Makes ALGORITHM known to SGLang."""
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_registry import CustomSpecAlgo

    class Algorithm(CustomSpecAlgo):
        """Before 1.0 the scheduler asks these of any algorithm, and only SGLang's own have them."""

        carries_draft_hidden_states = SpeculativeAlgorithm.carries_draft_hidden_states
        create_future_map = SpeculativeAlgorithm.create_future_map
        need_topk = SpeculativeAlgorithm.need_topk

    kind = Algorithm if compat.before_1_0() else CustomSpecAlgo
    # Overlap is off all the same. Without this SGLang would warn of it.
    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=kind)(find_worker_class)


def _refuse_options(server_args: Any) -> None:
    for name, choices in _CHOICES.items():
        if (value := getattr(server_args, name)) not in choices:
            flag = f"--{name.replace('_', '-')}"
            raise UnsupportedError(f"ATOM does not support speculative decoding with {flag} {value}. Leave it out.")
    if compat.attention_dp_size(server_args) > 1:
        raise UnsupportedError("ATOM does not support speculative decoding under DP attention. Use --tp-size alone.")


def _max_drafts(server_args: Any, method: Method) -> int:
    """SGLang counts the token before the drafts among them."""
    steps: int | None = None if method == "ngram" else server_args.speculative_num_steps
    tokens: int | None = server_args.speculative_num_draft_tokens
    if steps is not None:
        return steps
    return _DEFAULT_DRAFTS if tokens is None else tokens - 1
