"""The gridding operators. Import them from `gridkit`."""

from gridkit._stored import publish
from gridkit.grid._chamfer import ChamferDistance, chamfer_distance, squared_distances
from gridkit.grid._common import cloud_pair
from gridkit.grid._gridding import Gridding, gridding
from gridkit.grid._loss import GriddingLoss, gridding_loss
from gridkit.grid._reverse import GriddingReverse, gridding_reverse
from gridkit.grid._sampling import CubicFeatureSampling, cubic_feature_sampling
from gridkit.grid._splat import Splat, splat

__all__ = [
    "ChamferDistance",
    "CubicFeatureSampling",
    "Gridding",
    "GriddingLoss",
    "GriddingReverse",
    "Splat",
    "chamfer_distance",
    "cubic_feature_sampling",
    "gridding",
    "gridding_loss",
    "gridding_reverse",
    "splat",
]
publish("gridkit", map(globals().get, __all__))
__all__ += ["cloud_pair", "squared_distances"]  # For the GRNet drop-in. They are not public.
