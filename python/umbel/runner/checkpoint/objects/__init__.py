"""Finds, saves and restores the objects of a ServerApp's process."""
