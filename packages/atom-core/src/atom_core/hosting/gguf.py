"""A host reads no GGUF that ATOM could compute from, so it is given a folder that is generated from the file."""

from typing import Any

from atom_core.checkpoint.files import find_gguf, locate


def point_at_folder(arguments: Any, model_field: str, tokenizer_field: str, token: str | bool | None = None) -> None:
    """Changes a host's `arguments` if they name a GGUF model. It is still served under the name that they gave."""
    name = getattr(arguments, model_field)
    file = find_gguf(name, revision=arguments.revision, cache_dir=arguments.download_dir, token=token)
    if file is None:
        return
    if getattr(arguments, tokenizer_field) == name:
        setattr(arguments, tokenizer_field, None)
    needs_tokenizer = not getattr(arguments, tokenizer_field) and not arguments.skip_tokenizer_init
    setattr(arguments, model_field, str(locate(file, tokenizer=needs_tokenizer)))
    arguments.served_model_name = arguments.served_model_name or name
    if arguments.load_format == "gguf":
        arguments.load_format = "auto"
    if arguments.quantization == "gguf":
        arguments.quantization = None
