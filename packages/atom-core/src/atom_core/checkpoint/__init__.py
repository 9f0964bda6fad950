"""Reading checkpoints: plan from the headers, then bind the mapped files."""
