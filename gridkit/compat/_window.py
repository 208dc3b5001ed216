"""Models and tensors that were pickled with commit 4f95d08 look for `Window` here."""

from gridkit.sparse.engine import Window

__all__ = ["Window"]
