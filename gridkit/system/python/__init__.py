"""Python environments, their packages and their torch."""
