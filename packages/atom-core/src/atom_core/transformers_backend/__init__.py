"""Runs a decoder as transformers defines it, with ATOM's matmuls, attention and cache under it."""
