"""vLLM reads no GGUF, so it is given a folder that is generated from the file."""

from collections.abc import Callable
from typing import Any

from atom_core.hosting.gguf import point_at_folder


def substitute_folder(create: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps whatever first reads the model that the arguments name. It is still served under the file's name."""
    point_at_folder(arguments, model_field="model", tokenizer_field="tokenizer")
    return create(arguments, *args, **kwargs)
