"""Checks a checkpoint against its reference in transformers, and the kernels that serve it against float32 ones."""
