"""EAGLE3 draft heads."""
