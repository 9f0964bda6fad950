"""Tiny checkpoints of each kind, and what transformers computes with them."""
