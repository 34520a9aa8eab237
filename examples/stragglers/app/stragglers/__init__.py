"""Three ways to deal with slow devices."""
