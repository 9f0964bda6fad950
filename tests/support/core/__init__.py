"""Ways to run the core without a host, and to judge its logits."""
