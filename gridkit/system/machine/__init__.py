"""GPUs, their architectures, the driver and the releases of CUDA."""
