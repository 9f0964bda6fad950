"""The blocks that all models share. Modules are named after their tensors in a checkpoint."""
