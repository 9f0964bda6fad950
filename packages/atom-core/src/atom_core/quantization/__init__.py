"""Writes quantized checkpoints, and tells which tensors quantizing rounds."""
