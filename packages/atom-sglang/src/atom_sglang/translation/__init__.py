"""Translates between SGLang and the core: checkpoints, steps, caches and process groups."""
