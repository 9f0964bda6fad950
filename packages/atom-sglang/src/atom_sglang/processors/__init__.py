"""Image processors that SGLang lacks. It imports this package by name."""
