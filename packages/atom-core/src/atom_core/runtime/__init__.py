"""The contract with a host."""
