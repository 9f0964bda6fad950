"""Builds and loads the drafter that the user has asked for. One that does not fit its target is refused before that."""

from pathlib import Path
from typing import NamedTuple

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import LoadPlan, plan_load, stored_tensors
from atom_core.errors import CheckpointError, UnsupportedError, cannot_load
from atom_core.layers.attention.gqa import Attention
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.state import MAX_VERIFIED_TOKENS
from atom_core.speculation import eagle3
from atom_core.speculation.heads import Eagle3Drafter, HeadDrafter
from atom_core.speculation.ngrams import NgramDrafter
from atom_core.speculation.records import Method, Options
from atom_core.speculation.small_model import TOKENS_IN_FIRST_PASS, ModelDrafter
from atom_core.speculation.speculator import Speculator

_ANOTHER_DRAFT = "Use a draft that was made for this model."
# Models that share a tokenizer pad their tables differently: Qwen2.5's have 151,936 or 152,064 rows for 151,665 tokens.
_MAX_PADDING = 512


class _PlannedDraft(NamedTuple):
    model: LanguageModel
    plan: LoadPlan


def method_of(model: str, revision: str | None, cache_dir: str | None, token: str | bool | None) -> Method:
    """For a user who has named a draft, but not its kind."""
    config = Config.read(locate(model, revision=revision, cache_dir=cache_dir, token=token, weights=False))
    return "eagle3" if eagle3.describes_head(config) else "draft_model"


def check(options: Options, backbone: Backbone, target: LanguageModel, on_gpu: bool = False) -> None:
    """Call this in the host's front process. It reads no weights."""
    if not 0 < options.max_drafts < MAX_VERIFIED_TOKENS:
        raise UnsupportedError(
            f"ATOM verifies from 1 to {MAX_VERIFIED_TOKENS - 1} drafts at once, not {options.max_drafts}."
        )
    if target.context.task != "generate":
        raise UnsupportedError("ATOM does not support speculative decoding with a model that does not generate.")
    if on_gpu and (options.method != "mtp" or _has_state(target)):
        raise UnsupportedError(
            "On a GPU, ATOM speculates only with an MTP head, and not in a model with recurrent layers."
        )
    _plan_draft(options, backbone, target)


def load_speculator(options: Options, backbone: Backbone, target: LanguageModel) -> Speculator:
    """`backbone` is the one that built `target`."""
    max_rows = backbone.max_requests + 1  # a host may count them from 1
    planned = _plan_draft(options, backbone, target)
    if planned is None:
        if options.method == "mtp":
            return Speculator(target, HeadDrafter(target, target, max_rows), options)
        drafter = NgramDrafter(options.shortest_match, options.longest_match, target.vocab_size)
        return Speculator(target, drafter, options)

    draft = planned.model
    planned.plan.bind(draft.context.device)
    if options.method == "eagle3":
        return Speculator(target, Eagle3Drafter(target, draft, max_rows), options, draft.mapped_weight_bytes)
    return Speculator(target, ModelDrafter(target, draft), options, draft.mapped_weight_bytes)


def _plan_draft(options: Options, backbone: Backbone, target: LanguageModel) -> _PlannedDraft | None:
    if options.method in ("mtp", "ngram"):
        return None
    if not options.model:
        raise UnsupportedError(f"ATOM needs a checkpoint to speculate by {options.method}. Name one.")
    own_backbone = Backbone(
        backbone.host,
        backbone.device,
        max_tokens=max(backbone.max_tokens, TOKENS_IN_FIRST_PASS * backbone.max_requests),
        images=False,
        max_requests=backbone.max_requests,
        max_context=backbone.max_context,
        context_length=backbone.context_length or target.max_length or backbone.max_context,
    )
    try:
        folder = locate(options.model, revision=options.revision, cache_dir=options.cache_dir, token=options.token)
        draft = (_build_head if options.method == "eagle3" else _build_small_model)(folder, own_backbone, target)
        return _PlannedDraft(draft, plan_load(draft, folder))
    except CheckpointError as error:
        raise CheckpointError(f"{error} That checkpoint is the draft, {options.model}.") from None


def _build_head(folder: Path, backbone: Backbone, target: LanguageModel) -> LanguageModel:
    has_embeddings = any("embed_tokens." in name for name in stored_tensors(folder))
    config = eagle3.fitted_config(Config.read(folder), target, has_embeddings)
    target.tap_layers(config.integers("tapped_layers"))
    return backbone.build(config, target.context.dtype, eagle3.ROW)


def _build_small_model(folder: Path, backbone: Backbone, target: LanguageModel) -> LanguageModel:
    config = Config.read(folder)
    if eagle3.describes_head(config):
        raise cannot_load("it is an EAGLE3 head, and no model of its own", "Ask for the method EAGLE3.")
    draft = backbone.build(config, target.context.dtype)
    if abs(draft.vocab_size - target.vocab_size) > _MAX_PADDING:
        raise cannot_load(
            f"its vocabulary has {draft.vocab_size} tokens, and the target's {target.vocab_size}", _ANOTHER_DRAFT
        )
    if draft.context.task != "generate":
        raise cannot_load("it does not generate", _ANOTHER_DRAFT)
    if _has_state(draft) or any(spec.tokens_per_row > 1 for spec in draft.cache_specs.values()):
        raise UnsupportedError("ATOM does not support a draft model with recurrent layers or compressed caches.")
    if any(isinstance(module, Attention) and module.is_sparse for module in draft.modules()):
        raise UnsupportedError("ATOM does not support a draft model with block-sparse attention.")
    return draft


def _has_state(model: LanguageModel) -> bool:
    return any(spec.kind == "state" for spec in model.cache_specs.values())
