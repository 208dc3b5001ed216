"""Repeats a kept call, varies it, and words what that shows."""
