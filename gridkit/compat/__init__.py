"""Lets models for GRNet, spconv, MinkowskiEngine, TorchSparse and FlexGEMM import gridkit instead.

Nothing is shadowed until `install()` is called, and torch is loaded only when needed.
"""

from gridkit.compat._imports import install

__all__ = ["install"]
