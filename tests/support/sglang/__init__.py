"""SGLang through its own API."""
