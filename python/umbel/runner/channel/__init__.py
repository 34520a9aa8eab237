"""How the runner talks to Umbel: frames on a socket, and the file of reports."""
