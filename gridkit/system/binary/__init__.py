"""ELF files, their device code, and which GPUs that runs on."""
