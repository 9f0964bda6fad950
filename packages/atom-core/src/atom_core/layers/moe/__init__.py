"""The MoE layer and its experts."""
