"""Kimi Linear and Kimi-K3."""
