"""The adapters for the Mamba-2 layers of transformers' models, and for their other causal convolutions."""
