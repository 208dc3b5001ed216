"""The sparse engine as the drop-ins in `gridkit.compat` see it. This is not public.

A drop-in imports nothing else of `gridkit.sparse`, and calls no `torch.ops.gridkit` itself. It
keeps its library's names, layouts and defaults, and leaves the rest to these four steps:

1. Sites. `checked_coords` and `distinct` turn a user's coordinates into those of `new_sites`.
   `Sites.reach` gives the sites that a strided or generative layer leads to, by a `Rule`.
2. A window. `Window.of` takes a layer's offsets in the order of its library's weights.
3. A link. `Window.link` pairs the rows of two sets of sites, and caches the map with them.
4. Arithmetic. `convolve` and `pool` go along a link from the fine side to the coarse one, and
   `convolve_back` and `pool_back` go the other way. `operands` checks a convolution's tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridkit._stored import publish
from gridkit.native.library import cacheable
from gridkit.sparse._batch_norm import call_layer, may_replace_calls, with_own_kernels
from gridkit.sparse._checks import beside_layer as check_layer_device
from gridkit.sparse._checks import rows as check_row_count
from gridkit.sparse._functions import (
    convolve,
    convolve_back,
    operands,
    pool,
    pool_back,
)
from gridkit.sparse._holder import FeatureHolder
from gridkit.sparse._link import Link
from gridkit.sparse._ops.cloud_norm import standardize
from gridkit.sparse._ops.conv import convolve_rows
from gridkit.sparse._ops.levels import Rule, sparse_distinct
from gridkit.sparse._ops.maps import neighbor_table
from gridkit.sparse._ops.segments import blend_rows, reduce_rows, repeat_row, take_rows
from gridkit.sparse._ops.sites import (
    COORDINATE_LIMIT,
    RepeatedSiteError,
    integers,
    row_order,
    sparse_checked,
    sparse_sorted,
)
from gridkit.sparse._ops.voxels import resolved_cells
from gridkit.sparse._reentrant import guarded
from gridkit.sparse._regions import Offset
from gridkit.sparse._regions import of_region as region_offsets
from gridkit.sparse._sites import Batch, Integers, Sites
from gridkit.sparse._sync import SYNCED_KINDS, SyncedBatchNorm, synchronised
from gridkit.sparse._tail import NORMS, RELUS, TAILED_FORWARDS, Tail, fusable_at
from gridkit.sparse._tensor import SparseTensor, assemble, check_coords, prune
from gridkit.sparse._tracing import are_known_equal, changes, is_known, least, refuse_export, unless
from gridkit.sparse._voxels import interpolate
from gridkit.sparse._window import Window, sizes

__all__ = [  # noqa: RUF022 - grouped by subject
    # Sites
    "Batch",
    "COORDINATE_LIMIT",
    "Integers",
    "RepeatedSiteError",
    "Rule",
    "Sites",
    "checked_coords",
    "distinct",
    "find_rows",
    "new_sites",
    "row_order",
    "sorted_sites",
    # Windows and links
    "Link",
    "Offset",
    "Window",
    "neighbor_table",
    "region_offsets",
    "sizes",
    # Arithmetic
    "convolve",
    "convolve_back",
    "convolve_rows",
    "operands",
    "pool",
    "pool_back",
    "reduce_rows",
    "repeat_row",
    "standardize",
    "take_rows",
    "weighted_rows",
    "blend_rows",
    # The normalisation and the ReLU after a convolution
    "NORMS",
    "RELUS",
    "TAILED_FORWARDS",
    "Tail",
    "fusable_at",
    "may_replace_calls",
    "with_own_kernels",
    # gridkit's own tensor, for what it already does
    "FeatureHolder",
    "SparseTensor",
    "as_native",
    "interpolate",
    "prune",
    "sites_of",
    # Batch normalisation over all ranks
    "SYNCED_KINDS",
    "SyncedBatchNorm",
    "synchronised",
    # Checks
    "call_layer",
    "check_coords",
    "check_layer_device",
    "check_row_count",
    "guarded",
    "is_shared_with_numpy",
    "resolved_cells",
    # For traced graphs, in which a size is read as `.shape[0]`, and never by `len`
    "are_known_equal",
    "changes",
    "count_clouds",
    "is_known",
    "least",
    "refuse_export",
    "unless",
    # Making tensors
    "cacheable",
    "integers",
]


def checked_coords(
    coords: Tensor,
    *,
    shape: Sequence[int] | None = None,
    batch_size: int | None = None,
    refuse_repeats: bool = False,
) -> Tensor:
    """An int32 copy. Raises for a site outside the limits, and if asked a RepeatedSiteError."""
    checked: Tensor = sparse_checked(coords, shape, batch_size, refuse_repeats)
    return checked


def distinct(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sites in order of first appearance, each row's site, and each site's first row."""
    found: tuple[Tensor, Tensor, Tensor] = sparse_distinct(coords)
    return found


def sorted_sites(coords: Tensor) -> Tensor:
    """By the first column, then the second, and so on."""
    ordered: Tensor = sparse_sorted(coords)
    return ordered


def new_sites(
    coords: Tensor,
    stride: Integers,
    *,
    shape: Integers | None = None,
    batch_size: int | None = None,
) -> Sites:
    """From coordinates that are already checked and distinct."""
    return Sites(coords, stride, shape, Batch(coords, batch_size))


def is_shared_with_numpy(tensor: Tensor) -> bool:
    """Then torch's count of its changes tells nothing. torch marks such memory as fixed in size."""
    if torch.compiler.is_compiling():
        return False
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def count_clouds(coords: Tensor) -> int:
    """One more than the largest batch index of checked coordinates."""
    return Batch(coords, None).size


def find_rows(sites: Sites, queries: Tensor) -> Tensor:
    """The row of each of the coordinates `queries` among the sites, or -1."""
    no_offset = [0] * len(sites.stride)
    rows: Tensor = torch.ops.gridkit.sparse_find(sites.coords, queries, no_offset)[0]
    return rows


def weighted_rows(
    values: Tensor, source: Tensor, target: Tensor, weights: Tensor, count: int
) -> Tensor:
    """`out[target] += weights * values[source]`, in float32 or float64, skipping rows of -1."""
    out: Tensor = torch.ops.gridkit.sparse_sum_rows(values, source, target, weights, count)
    return out


def as_native(features: Tensor, sites: Sites) -> SparseTensor:
    """Shares the features and the sites, and checks neither."""
    return assemble(features, sites, ())


def sites_of(x: SparseTensor) -> Sites:
    return x._sites


# Models and the drop-ins' tensors hold these.
publish(__name__, [Batch, Sites, SyncedBatchNorm, Window])
