"""Runs ATOM inside stock vLLM. It has no API: vLLM finds it through entry points."""
