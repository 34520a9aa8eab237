"""The process that calls a ServerApp."""
