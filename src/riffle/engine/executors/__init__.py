"""Where tasks run: on this machine, among ranks, in SLURM arrays or on Ray. The choice never changes a result."""
