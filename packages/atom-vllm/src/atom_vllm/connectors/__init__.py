"""vLLM's own KV connectors on a CPU: a prompt cache on disk, and prefill and decode on separate machines."""
