"""SGLang's own GGUF reader is for its GPU kernels, so it is given a folder that is generated from the file."""

from collections.abc import Callable
from typing import Any

from atom_core.hosting.gguf import point_at_folder


def substitute_folder(resolve_once: Callable[[Any], Any], args: Any) -> Any:
    """Wraps the resolution of the arguments. The model is still served under the file's name."""
    point_at_folder(args, model_field="model_path", tokenizer_field="tokenizer_path")
    return resolve_once(args)
