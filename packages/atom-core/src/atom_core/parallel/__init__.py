"""The ranks that a host has launched, and what passes between them."""
