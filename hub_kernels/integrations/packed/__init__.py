"""Keeps quantised weights packed, from the checkpoint to the kernels and back. docs/architecture.md has the design."""
