"""Saves and restores the files that a run has written."""
