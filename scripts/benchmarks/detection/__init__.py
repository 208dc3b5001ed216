"""The parts of scripts/benchmarks/detectors.py."""
