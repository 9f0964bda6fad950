"""Runs ATOM inside stock SGLang. SGLang finds this package through its entry points."""
