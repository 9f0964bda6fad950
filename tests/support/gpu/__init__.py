"""What the GPU back ends need to run without a GPU."""
