"""vLLM reads no GGUF, so it is given the folder that stands for the file."""

from collections.abc import Callable
from typing import Any

from atom_core.checkpoint.files import is_gguf, locate


def substitute_folder(create: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps whatever first reads the model that the arguments name. It is still served under the file's name."""
    file = arguments.model
    if is_gguf(file):
        if arguments.tokenizer == file:
            arguments.tokenizer = None
        needs_tokenizer = not arguments.tokenizer and not arguments.skip_tokenizer_init
        arguments.model = str(locate(file, tokenizer=needs_tokenizer))
        arguments.served_model_name = arguments.served_model_name or file
        if arguments.load_format == "gguf":
            arguments.load_format = "auto"
        if arguments.quantization == "gguf":
            arguments.quantization = None
    return create(arguments, *args, **kwargs)
