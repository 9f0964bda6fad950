"""Attention over paged caches, and RoPE."""
