"""The Triton back end, for NVIDIA and AMD GPUs."""
