"""Records an app's figures and its final model."""
