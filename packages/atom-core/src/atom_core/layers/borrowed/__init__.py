"""The general path: a decoder as transformers defines it, with ATOM's products, attention and cache under it."""
