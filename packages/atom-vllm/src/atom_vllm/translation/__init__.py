"""Translates between vLLM and the core: checkpoints, steps, caches and process groups."""
