"""Keeps packed sequences apart in any decoder."""
