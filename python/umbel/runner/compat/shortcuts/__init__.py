"""Quicker forms of flwr's own functions. Each gives the very bytes that flwr gives."""
