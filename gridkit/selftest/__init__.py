"""Runs the kernels and compares them: without torch while installing, through torch after."""
