"""The parts of scripts/detectors.py."""
