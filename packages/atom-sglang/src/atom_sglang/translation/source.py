"""Restates the arguments that name a checkpoint, in terms that SGLang knows, before it resolves them."""

import json
from collections.abc import Callable
from typing import Any

from atom_core.checkpoint.files import find_gguf, locate
from atom_core.hosting.gguf import point_at_folder
from atom_core.hosting.source import Source


def restate(resolve_once: Callable[[Any], Any], args: Any) -> Any:
    """Wraps the resolution of the arguments. A second call must assign nothing, since they are sealed by then."""
    name = args.model_path
    point_at_folder(args, model_field="model_path", tokenizer_field="tokenizer_path")
    if draft := args.speculative_draft_model_path:
        folder = args.model_path if draft == name else _draft_folder(args)
        if folder != draft:
            args.speculative_draft_model_path = folder

    given = json.loads(args.json_model_override_args or "{}")
    source = Source(args.model_path, args.revision, args.download_dir)
    overrides = source.with_token_labels(given, pools=args.is_embedding, tokenizer=args.tokenizer_path)
    if overrides != given:
        args.json_model_override_args = json.dumps(overrides)
    return resolve_once(args)


def allow_colon(is_uri: Callable[[str], bool], model_or_path: str) -> bool:
    """SGLang keeps a served name's colon for MODEL:LORA, except in a URI. Its routes match the whole name first."""
    return True


def _draft_folder(args: Any) -> str:
    """SGLang would look for a draft's GGUF file on the hub by rules of its own."""
    draft: str = args.speculative_draft_model_path
    file = find_gguf(draft, revision=args.speculative_draft_model_revision, cache_dir=args.download_dir)
    return str(locate(file)) if file else draft
