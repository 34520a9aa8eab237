"""A run's tree of files, and which of them its processes use and change."""
