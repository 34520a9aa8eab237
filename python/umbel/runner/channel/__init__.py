"""How the runner talks to Umbel: frames on a socket, the grid that sends them, and reports."""
