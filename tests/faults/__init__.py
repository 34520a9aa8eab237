"""Faults of nodes, networks and the server, each against stock clients: see docs/recovery.md."""
