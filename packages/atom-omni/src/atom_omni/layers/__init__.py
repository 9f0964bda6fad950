"""Layers of omni, diffusers and transformers that have a faster form on the core's kernels."""
