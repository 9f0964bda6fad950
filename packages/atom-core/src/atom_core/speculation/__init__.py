"""Speculative decoding: propose drafts, verify them, and commit those that are accepted."""
