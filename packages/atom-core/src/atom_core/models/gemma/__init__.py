"""Gemma 2 and Gemma 3."""
