"""A host reads no GGUF that ATOM could compute from, so it is given a folder that is generated from the file."""

from typing import Any

from atom_core.checkpoint.files import is_gguf, locate


def point_at_folder(arguments: Any, model_field: str, tokenizer_field: str) -> None:
    """Changes a host's `arguments` if they name a GGUF file. The model is still served under the file's name."""
    file = getattr(arguments, model_field)
    if not is_gguf(file):
        return
    if getattr(arguments, tokenizer_field) == file:
        setattr(arguments, tokenizer_field, None)
    needs_tokenizer = not getattr(arguments, tokenizer_field) and not arguments.skip_tokenizer_init
    setattr(arguments, model_field, str(locate(file, tokenizer=needs_tokenizer)))
    arguments.served_model_name = arguments.served_model_name or file
    if arguments.load_format == "gguf":
        arguments.load_format = "auto"
    if arguments.quantization == "gguf":
        arguments.quantization = None
