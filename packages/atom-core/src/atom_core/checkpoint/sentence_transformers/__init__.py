"""What sentence-transformers saves beside a model: how to tokenize a text, and how to pool its hidden states."""
