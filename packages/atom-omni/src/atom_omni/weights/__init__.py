"""Weights that omni would copy, misread or not read: mapped ones, FP8, GGUF, and LoRA as diffusers saves it."""
