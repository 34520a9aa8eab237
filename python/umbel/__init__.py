"""The Python side of Umbel."""
