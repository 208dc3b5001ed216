"""Gridding and sparse-convolution kernels for PyTorch, built for your GPU and tested on it.

Importing this package loads neither torch nor a binary, so its commands start on a broken machine.
"""

import importlib
from typing import TYPE_CHECKING

from gridkit import _stored  # noqa: F401  It answers for the modules that stored models name.
from gridkit.errors import CudaError, GridkitError

if TYPE_CHECKING:
    from gridkit.grid import (
        ChamferDistance,
        CubicFeatureSampling,
        Gridding,
        GriddingLoss,
        GriddingReverse,
        Splat,
        chamfer_distance,
        cubic_feature_sampling,
        gridding,
        gridding_loss,
        gridding_reverse,
        splat,
    )

__version__ = "0.1.0"

__all__ = [
    "ChamferDistance",
    "CubicFeatureSampling",
    "CudaError",
    "Gridding",
    "GriddingLoss",
    "GriddingReverse",
    "GridkitError",
    "Splat",
    "chamfer_distance",
    "cubic_feature_sampling",
    "gridding",
    "gridding_loss",
    "gridding_reverse",
    "splat",
]


def __getattr__(name: str) -> object:
    if name in ("compat", "sparse", "testing"):
        return importlib.import_module(f"gridkit.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'gridkit' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module("gridkit.grid"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
