"""Loads the binaries, checks them against the device, and passes them pointers."""
