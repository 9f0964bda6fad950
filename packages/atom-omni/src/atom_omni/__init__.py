"""Runs ATOM inside stock vllm-omni, which finds this package through its entry points."""
