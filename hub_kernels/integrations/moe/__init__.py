"""The adapters for experts."""
