"""Inputs for kernels, and comparisons with their references."""
