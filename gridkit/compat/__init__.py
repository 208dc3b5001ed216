"""Lets models written for GRNet, spconv and MinkowskiEngine import gridkit in their place.

Nothing is shadowed until `install()` is called, and torch is loaded only when needed.
"""

from gridkit.compat._imports import install

__all__ = ["install"]
