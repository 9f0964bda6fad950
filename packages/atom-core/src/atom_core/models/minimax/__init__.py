"""MiniMax-M2 and MiniMax-M3."""
