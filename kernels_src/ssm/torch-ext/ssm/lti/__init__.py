"""The time-invariant scan of a system for each head."""
