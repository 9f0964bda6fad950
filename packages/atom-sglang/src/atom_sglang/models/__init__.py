"""SGLang takes its models from the modules of this package."""
