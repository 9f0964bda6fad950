"""The name that SGLang knows ATOM's parts by."""

NAME = "atom"
"""Of the platform, the attention back end and the sampler."""
