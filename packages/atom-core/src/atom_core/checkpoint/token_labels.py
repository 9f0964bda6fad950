"""Makes a classifier of a decoder that answers with a token, as Qwen3-Reranker does with "yes" or "no".

Such a checkpoint has no classifier's weights, and some rows of its output layer take their place. Either vLLM's
overrides name those tokens or sentence-transformers' LogitScore module does. Both become the same overrides here.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sentence_transformers.files import (
    kind_of,
    read_module_settings,
    read_modules,
    refuse_other_keys,
    require_values,
)
from atom_core.errors import UnsupportedError

LABEL_IDS = "label_token_ids"
"""The config key for the token whose logit is each label's."""
BASELINE_ID = "baseline_token_id"
"""The config key for a token whose logit is subtracted from those."""
NAMED_TOKENS = "classifier_from_token"

_IS_QWEN3 = "is_original_qwen3_reranker"
_DIFFERENCE = "from_2_way_softmax"
_PLAIN = "no_post_processing"


def stored_overrides(folder: Path) -> dict[str, Any]:
    """Those that the folder's LogitScore module stands for. Empty if it has none."""
    module = next((module for module in read_modules(folder) if kind_of(module) == "LogitScore"), None)
    if module is None:
        return {}
    config = read_module_settings(folder, module, required=True)
    refuse_other_keys(config, ("true_token_id", "false_token_id", "module_input_name"))
    require_values(config, {"module_input_name": ["causal_logits"]})
    baseline = config.integer("false_token_id", minimum=0) if config.has("false_token_id") else None
    return _overrides(folder, [config.integer("true_token_id", minimum=0)], baseline)


def with_token_ids(given: Mapping[str, Any], folder: Path, vocabulary: Mapping[str, int]) -> dict[str, Any]:
    """A user's overrides, with the ids of the tokens that they name in place of vLLM's keys."""
    config = Config(given, file="the overrides")
    tokens = config.texts(NAMED_TOKENS)
    method = _DIFFERENCE if config.flag(_IS_QWEN3, False) else config.text("method", "")
    if not tokens or method not in (_DIFFERENCE, _PLAIN) or (method == _DIFFERENCE and len(tokens) != 2):
        raise UnsupportedError(
            f'ATOM needs a "method" beside {NAMED_TOKENS}: {_PLAIN}, for a label for each token, '
            f'or {_DIFFERENCE}, for one score from two tokens such as ["no", "yes"].'
        )
    if unknown := [token for token in tokens if token not in vocabulary]:
        raise UnsupportedError(f"ATOM finds no token {unknown[0]!r:.200} in the tokenizer. Correct {NAMED_TOKENS}.")
    token_ids = [vocabulary[token] for token in tokens]
    baseline = token_ids.pop(0) if method == _DIFFERENCE else None
    others = {key: value for key, value in given.items() if key not in (NAMED_TOKENS, _IS_QWEN3, "method")}
    # vLLM joins a query and a document into one text for such a model.
    return {"use_sep_token": False} | _overrides(folder, token_ids, baseline) | others


def _overrides(folder: Path, label_ids: Sequence[int], baseline_id: int | None) -> dict[str, Any]:
    names = Config.read(folder).architectures
    return {
        "architectures": [name.replace("ForCausalLM", "ForSequenceClassification") for name in names],
        "num_labels": len(label_ids),
        LABEL_IDS: list(label_ids),
        BASELINE_ID: baseline_id,
    }
