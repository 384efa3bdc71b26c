"""Submit a command as SLURM job arrays, one for each phase. The tasks of an array work together as ranks."""
