"""vLLM through its own API."""
