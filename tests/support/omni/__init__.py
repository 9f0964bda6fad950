"""Pipelines and workers of vllm-omni."""
