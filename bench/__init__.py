"""Umbel and stock flower-superlink side by side. Run it with scripts/bench."""
