#!/bin/bash
# Usage: sbatch campaign.sbatch campaign.toml [KEY=VALUES...] [flags of `umbel campaign run`]
# Submit it from an environment that has umbel and flwr. Submitting it again resumes the campaign.
#
# One host for the server, and one for each SuperNode:
#SBATCH --nodes=6
#SBATCH --time=12:00:00
#SBATCH --job-name=umbel
# The warning on which Umbel stops cleanly, and what lets it requeue the job into the same log:
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# With exec, the warning reaches Umbel and not this shell.
exec umbel campaign run --slurm --requeue "$@"
