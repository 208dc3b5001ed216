"""Says whether each CUDA extension can run: observe, then judge. It never loads what it reads."""
