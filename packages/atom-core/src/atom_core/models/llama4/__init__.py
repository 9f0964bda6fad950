"""The language model of Llama 4."""
