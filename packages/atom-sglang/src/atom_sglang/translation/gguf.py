"""SGLang's own GGUF reader is for its GPU kernels, so it is given the folder that stands for the file."""

from collections.abc import Callable
from typing import Any

from atom_core.checkpoint.files import is_gguf, locate


def substitute_folder(resolve_once: Callable[[Any], Any], args: Any) -> Any:
    """Wraps the resolution of the arguments. The model is still served under the file's name."""
    file = args.model_path
    if is_gguf(file):
        if args.tokenizer_path == file:
            args.tokenizer_path = None
        needs_tokenizer = not args.tokenizer_path and not args.skip_tokenizer_init
        args.model_path = str(locate(file, tokenizer=needs_tokenizer))
        args.served_model_name = args.served_model_name or file
        if args.load_format == "gguf":
            args.load_format = "auto"
        if args.quantization == "gguf":
            args.quantization = None
    return resolve_once(args)
