"""Replays the decoding steps of `generate` as CUDA graphs. The loop around them stays that of transformers."""
