"""Facts about architectures, drivers, toolkits, compilers and binaries. No torch."""
