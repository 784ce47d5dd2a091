"""The time-invariant scan that returns every state, real or complex."""
