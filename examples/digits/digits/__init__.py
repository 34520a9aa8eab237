"""Federated softmax regression on handwritten digits."""
