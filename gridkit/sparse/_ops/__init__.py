"""The dispatcher operators under the sparse layers. They take plain tensors.

All that depends on the values of coordinates happens inside them, which is what lets torch.compile
trace a network together with the building of its maps.

A list that can be empty is optional in its schema, because AOTInductor passes it as None.
Exported programs name these operators, so a new argument goes last and has a default.
"""

from gridkit.native import library
from gridkit.sparse._ops import (
    cloud_norm,
    conv,
    counts,
    flops,
    labels,
    levels,
    maps,
    marks,
    norm,
    pool,
    segments,
    sites,
    voxels,
)

__all__ = [
    "cloud_norm",
    "conv",
    "counts",
    "flops",
    "labels",
    "levels",
    "maps",
    "marks",
    "norm",
    "pool",
    "segments",
    "sites",
    "voxels",
]

# The Python around them counts rows and clouds, and decides by those counts.
library.refuse_jit_trace("sparse_")
