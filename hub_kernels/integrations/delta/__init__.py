"""The adapter for the layers with a gated delta rule."""
