"""The Triton back end, for NVIDIA and AMD GPUs.

backend.py maps each op to a function that launches its kernels. Kernels take tensors as the named tuples of views.py.
Their upper-case parameters are compiled in, and BLOCK_* is the side of a tile: a power of two, masked where it is more
than the size that it covers.
"""
