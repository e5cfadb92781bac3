"""Where a job runs: its pool of nodes and spares, and Slurm."""
