"""Libraries for NVIDIA's GPUs. Each back end takes some ops and shapes, and leaves the rest to Triton."""
