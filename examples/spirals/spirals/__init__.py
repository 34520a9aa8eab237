"""A small PyTorch network that learns to tell three spirals apart."""
