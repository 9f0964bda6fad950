"""The files of a checkpoint's folder."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
GGUF_LINK = "atom-weights.link"
"""Only in the folder that stands for a GGUF file."""
