"""GGUF, the single file of llama.cpp: its header, its blocks of weights, and the config and tokenizer in it."""
