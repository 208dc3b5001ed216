"""The gridding operators. Import them from `gridkit`."""

from gridkit.grid._gridding import Gridding, gridding
from gridkit.grid._reverse import GriddingReverse, gridding_reverse
from gridkit.grid._sampling import CubicFeatureSampling, cubic_feature_sampling
from gridkit.grid._splat import Splat, splat

__all__ = [
    "CubicFeatureSampling",
    "Gridding",
    "GriddingReverse",
    "Splat",
    "cubic_feature_sampling",
    "gridding",
    "gridding_reverse",
    "splat",
]
