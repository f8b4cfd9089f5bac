kind: slurm  # submit the command as a Slurm job, and follow it
