"""The adapter for the Mamba-2 layers of transformers' models."""
