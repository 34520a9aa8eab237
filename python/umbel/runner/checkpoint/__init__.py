"""Takes a run's checkpoints, and goes on from one."""
