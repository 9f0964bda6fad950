"""The language model of Gemma 4."""
