"""Diagnoses of an environment and of a log. They observe, judge and print apart. No torch."""
