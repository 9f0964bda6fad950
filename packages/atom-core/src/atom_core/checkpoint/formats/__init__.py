"""Weight formats, a file for each: its keys in `quantization_config`, and what they say about the stored tensors.

Most formats differ only in those keys, and `row_major` reads their tensors. GGUF is in `checkpoint.gguf`.
"""
