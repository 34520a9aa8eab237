"""The processes that call a ClientApp."""
