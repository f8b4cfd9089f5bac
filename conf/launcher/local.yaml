kind: local  # ranks on this machine, or those of an outside torchrun or Slurm
