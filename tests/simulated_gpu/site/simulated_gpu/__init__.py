"""The part of the simulated GPU that runs inside each process. docs/testing.md describes it."""
