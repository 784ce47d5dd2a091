"""The adapters for a language model's head and loss."""
