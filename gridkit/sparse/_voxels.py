"""From points to voxels, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gridkit.native import arguments, memory
from gridkit.reference import sparse as twins
from gridkit.sparse import _checks
from gridkit.sparse._ops.segments import blend_rows, merge_rows, take_rows
from gridkit.sparse._ops.sites import COORDINATE_LIMIT, integers
from gridkit.sparse._ops.voxels import sparse_corners, sparse_quantize, sparse_voxels
from gridkit.sparse._tensor import SparseTensor, check_sparse, on_new_sites
from gridkit.sparse._tracing import is_exporting

VoxelSize = float | Sequence[float]


def _sizes(where: str, points: Tensor, voxel_size: Any) -> Tensor:
    """One for each axis, in float64 on the CPU."""
    arguments.tensor(where, "points", points)
    arguments.floats(where, "points", points, "N", "D")
    axes = points.shape[1]
    advice = f"\n{_checks.EXTRA_COLUMNS}" if axes > 3 and where == "voxelize" else ""
    if not 1 <= axes <= 4:
        raise ValueError(
            f"{where}: expected points [N, D] with D from 1 to 4, found D = {axes}.{advice}"
        )
    if isinstance(voxel_size, np.ndarray):
        voxel_size = voxel_size.copy()  # torch refuses a reversed array.
    if isinstance(voxel_size, (Tensor, np.ndarray, np.number)):
        given = torch.as_tensor(voxel_size, device="cpu").double()
        if given.dim() == 0 or given.shape == (axes,):
            return given.expand(axes)
    sizes = list(voxel_size) if isinstance(voxel_size, (list, tuple)) else [voxel_size] * axes
    if len(sizes) != axes or not all(isinstance(s, (int, float, torch.SymFloat)) for s in sizes):
        raise ValueError(
            f"{where}: expected voxel_size to be a number above 0 or {axes} of them, "
            f"found {voxel_size!r}.{advice}"
        )
    # torch.onnx.export would round the number in the product below to float32.
    is_fixed = not torch.compiler.is_compiling() or is_exporting()
    if is_fixed and not any(isinstance(s, torch.SymFloat) for s in sizes):
        return torch.tensor(sizes, dtype=torch.float64, device="cpu")
    # A product keeps a size symbolic, where torch.tensor would have each value compiled anew.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * size for size in sizes])


def _refuse_a_stray_column(points: Tensor, voxel_size: Any) -> None:
    """The values cannot tell an intensity from a time. A size for each axis shows what is meant."""
    is_array = isinstance(voxel_size, (Tensor, np.ndarray)) and voxel_size.ndim > 0
    if points.shape[1] == 4 and not (is_array or isinstance(voxel_size, (list, tuple))):
        raise ValueError(
            "voxelize: expected a voxel_size for each axis of points [N, 4], found a single one.\n"
            f"{_checks.EXTRA_COLUMNS} If the fourth is an axis, such as time, give four sizes."
        )


def _beside(where: str, points: Tensor, sizes: Tensor) -> Tensor:
    """The sizes, checked, on the points' device and in the dtype to divide in."""
    dtype = memory.wide(points.dtype)
    moved: Tensor = torch.ops.gridkit.sparse_cell_size(sizes, dtype, points.device, where)
    return moved


def _items(where: str, points: Tensor, batch: Tensor | None) -> Tensor | None:
    if batch is None:
        return None
    _checks.whole_numbers(where, "batch", batch, "Convert it with .long().")
    arguments.shaped(where, "batch", batch, "N")
    _checks.rows(where, "batch", batch, points.shape[0], "points")
    arguments.same_device(where, points=points, batch=batch)
    return batch.long()


def _cells(where: str, points: Tensor, sizes: Tensor, batch: Tensor | None) -> Tensor:
    cells: Tensor = sparse_quantize(
        points.detach(), sizes.detach(), _items(where, points, batch), where
    )
    return cells


def voxelize(
    points: Tensor,
    voxel_size: VoxelSize,
    features: Tensor | None = None,
    *,
    batch: Tensor | None = None,
    reduce: str = "mean",
    batch_size: int | None = None,
) -> tuple[SparseTensor, Tensor]:
    """Puts points into the cells `floor(points / voxel_size)`.

    The division is done in float32, or in float64 for float64 points, and gives the same cells on
    every device. Map coordinates such as UTM need float64, or a shift before they become float32.

    Args:
        points: `[N, D]`. Every column is an axis, so for LiDAR points with an intensity, write
            `voxelize(points[:, :3], 0.05, features=points)`.
        voxel_size: One size, or one for each axis. Four axes need one each, as a fourth column is
            often an intensity.
        features: `[N, C]`, by default a column of ones.
        batch: Each point's cloud, `[N]`. Without it there is one cloud.
        reduce: How a cell's features are merged, by "mean", "sum", "max" or "first".
        batch_size: Needed only if the last clouds may be empty.

    Returns:
        The tensor, with its sites in order of first appearance, and each point's row in it.

    Raises:
        ValueError: A point is not finite, or its dtype is too coarse for the cells around it. That
            is beyond 2^22 cells from the origin in float32, 512 in float16 and 64 in bfloat16.

    Examples:
        >>> points = torch.tensor([[0.1, 0.1, 0.1], [1.2, 0.0, 0.0], [0.3, 0.2, 0.1]])
        >>> x, rows = sparse.voxelize(points, 0.5, features=points)
        >>> x.coords.tolist(), rows.tolist()
        ([[0, 0, 0, 0], [0, 2, 0, 0]], [0, 1, 0])
    """
    sizes = _sizes("voxelize", points, voxel_size)
    _refuse_a_stray_column(points, voxel_size)
    _checks.reduction("voxelize", "reduce", reduce)
    if features is None:
        features = points.new_ones(points.shape[0], 1)
    _checks.features("voxelize", features, points, "points")
    batch = _items("voxelize", points, batch)
    if batch_size is not None:
        batch_size = arguments.integer("voxelize", "batch_size", batch_size, 0, COORDINATE_LIMIT)
    elif batch is None:
        batch_size = 1
    coords, rows, firsts = sparse_voxels(points.detach(), sizes.detach(), batch, batch_size)
    features = merge_rows(features, rows, firsts, reduce)
    return on_new_sites(features, coords, None, None, batch_size), rows


def voxel_labels(labels: Tensor, rows: Tensor, *, ignore_index: int = -100) -> Tensor:
    """Finds the most frequent label of each voxel. In a tie, the smallest wins.

    Args:
        labels: Each point's, `[N]`. They may be any integers, such as instance ids, as memory grows
            only with the numbers of points and voxels.
        rows: From `voxelize`. A point with a negative row has no vote.
        ignore_index: A point with this label has no vote, and a voxel without votes gets it.

    Returns:
        `rows.max() + 1` labels, in the dtype that was given.

    Examples:
        >>> sparse.voxel_labels(torch.tensor([7, 7, 2, 5]), torch.tensor([0, 0, 0, 1]))
        tensor([7, 5])
    """
    name = "voxel_labels"
    _checks.whole_numbers(name, "labels", labels, "Convert them with .long().")
    advice = "Pass the rows that voxelize returns: x, rows = voxelize(...)."
    if not isinstance(rows, Tensor):
        raise TypeError(
            f"{name}: expected rows to be a tensor, found {type(rows).__name__}.\n{advice}"
        )
    _checks.whole_numbers(name, "rows", rows, advice)
    arguments.shaped(name, "labels", labels, "N")
    arguments.shaped(name, "rows", rows, "N")
    _checks.rows(name, "labels", labels, rows.shape[0], "points")
    arguments.same_device(name, labels=labels, rows=rows)
    ignore_index = arguments.integer(name, "ignore_index", ignore_index, -(2**63), 2**63 - 1)
    voted: Tensor = torch.ops.gridkit.sparse_vote(labels, rows, ignore_index)
    return voted


def _nearest(x: SparseTensor, points: Tensor, sizes: Tensor, batch: Tensor | None) -> Tensor:
    # Through the finest cells, so that a point lands exactly where voxelize and the layers put it.
    cells = _cells("devoxelize", points, sizes, batch)
    if any(step != 1 for step in x.stride):
        cells = cells.div(integers([1, *x.stride], cells), rounding_mode="floor")
    rows = torch.ops.gridkit.sparse_find(x._sites.coords, cells, [0] * len(x.stride))[0]
    return take_rows(x.features, rows, narrows=True)


def _trilinear(
    x: SparseTensor, points: Tensor, sizes: Tensor, batch: Tensor | None, normalize: bool
) -> Tensor:
    wide = torch.promote_types(points.dtype, memory.wide(x.dtype))
    if wide != points.dtype:  # Once they are widened, nothing shows that they were too coarse.
        cells = _cells("devoxelize", points, sizes, batch)
        batch = cells[:, 0]  # Used, so that a compiler keeps the check.
    points = points.to(wide)
    cell = sizes * torch.tensor(x.stride, device="cpu")
    position = points / _beside("devoxelize", points, cell) - 0.5
    return interpolate("devoxelize", x, position, batch, normalize)


def interpolate(
    where: str, x: SparseTensor, position: Tensor, batch: Tensor | None, normalize: bool
) -> Tensor:
    """The features at positions `[N, D]` among the sites' own coordinates."""
    axes = len(x.stride)
    cells = _cells(where, position, torch.ones(axes, dtype=torch.float64, device="cpu"), batch)
    rows, weights = sparse_corners(x._sites.coords, cells, position.detach(), normalize)
    if position.requires_grad:
        weights = twins.corner_weights(position, rows >= 0, normalize)
    return blend_rows(x.features, rows, weights)


def devoxelize(
    x: SparseTensor,
    points: Tensor,
    voxel_size: VoxelSize,
    *,
    batch: Tensor | None = None,
    mode: str = "nearest",
    normalize: bool = True,
) -> Tensor:
    """Reads a sparse tensor at points.

    Args:
        x: A tensor of any stride.
        points: `[N, D]`.
        voxel_size: That of the finest level.
        batch: Each point's cloud, `[N]`. Several clouds need it.
        mode: "nearest" reads the cell that holds each point, or zeros. "trilinear" interpolates
            between cell centres, and gives a gradient to the points and to a `voxel_size` that is a
            tensor.
        normalize: Whether the weights of the cells that exist sum to 1. If not, the others count as
            zeros.

    Returns:
        Features `[N, C]`.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.devoxelize(x, torch.tensor([[1.5, 0.5, 0.5], [9, 9, 9]]), 1.0).tolist()
        [[1.0], [0.0]]
    """
    check_sparse("devoxelize", x)
    arguments.tensor("devoxelize", "points", points)
    if points.dim() == 2 and points.shape[1] > len(x.stride):
        raise ValueError(
            f"devoxelize: expected points of shape [N, {len(x.stride)}], found "
            f"{list(points.shape)}.\nIf the last columns are features, such as intensity, pass "
            f"points[:, :{len(x.stride)}]."
        )
    sizes = _sizes("devoxelize", points, voxel_size)
    arguments.shaped("devoxelize", "points", points, "N", len(x.stride))
    arguments.same_device("devoxelize", features=x.features, points=points)
    if batch is None:
        batch = torch.ops.gridkit.sparse_only_cloud(points.detach(), x.batch_size)
    if mode == "nearest":
        return _nearest(x, points, sizes, batch)
    if mode == "trilinear":
        return _trilinear(x, points, sizes, batch, normalize)
    raise ValueError(f'devoxelize: expected the mode "nearest" or "trilinear", found {mode!r}.')
