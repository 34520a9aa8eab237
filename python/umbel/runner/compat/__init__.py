"""All that depends on which release of flwr is installed."""
