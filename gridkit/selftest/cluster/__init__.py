"""One self-test across the ranks of torchrun or srun."""
