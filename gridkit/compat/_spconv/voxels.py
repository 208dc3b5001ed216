"""spconv's voxelisers, which keep a fixed number of points for each voxel."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gridkit.compat._names import Explains, refuse
from gridkit.compat._rounding import check_resolved
from gridkit.compat._spconv import tensorview
from gridkit.native import arguments, memory
from gridkit.sparse import engine


class PointToVoxel(Explains):
    """Voxels are in order of first appearance, with their coordinates reversed, as z, y, x."""

    _LIBRARY = "spconv"

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int | None,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        where = type(self).__name__
        self._size = torch.tensor([float(size) for size in vsize_xyz], device="cpu")
        bounds = torch.tensor([float(bound) for bound in coors_range_xyz], device="cpu")
        self.ndim = len(self._size)
        self._low, high = bounds[: self.ndim], bounds[self.ndim :]
        fits = 1 <= self.ndim <= 4 and len(high) == self.ndim
        if not fits or not ((self._size > 0) & (high > self._low) & high.isfinite()).all():
            raise ValueError(
                f"{where}: expected 1 to 4 voxel sizes above 0, and a range with the lower and "
                f"then the upper bound of each, found {vsize_xyz} and {coors_range_xyz}."
            )
        farthest = (torch.maximum(self._low.abs(), high.abs()) / self._size).max()
        check_resolved(where, torch.float32, float(farthest))  # spconv computes in float32.
        self._cells = ((high - self._low) / self._size + 0.5).floor()
        self.grid_size = self._cells.long().flip(0).tolist()
        self.num_point_features, self.device = num_point_features, torch.device(device)
        self.max_num_voxels = arguments.integer(where, "max_num_voxels", max_num_voxels, 0, 2**31)
        self.max_num_points_per_voxel = arguments.integer(
            where, "max_num_points_per_voxel", max_num_points_per_voxel
        )

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @torch.no_grad()
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The voxels' points, coordinates and counts, and each point's voxel or -1."""
        where, room = type(self).__name__, self.max_num_points_per_voxel
        arguments.tensor(where, "points", pc)
        arguments.floats(where, "points", pc, "N", self.num_point_features or "C")
        if pc.shape[1] < self.ndim:
            raise ValueError(
                f"{where}: expected at least {self.ndim} columns, found {pc.shape[1]}."
            )
        if not clear_voxels:
            refuse(where, "clear_voxels=False", "Leave it out: unused slots are always zero.")
        low, size, cells = (
            memory.constant(x.tolist(), x.dtype, pc.device)
            for x in (self._low, self._size, self._cells)
        )
        at = ((pc[:, : self.ndim].float() - low) / size).floor()
        inside = ((at >= 0) & (at < cells)).all(1).nonzero()[:, 0]
        batched = torch.nn.functional.pad(at[inside].int().flip(1), (1, 0))
        coords, rows, _ = engine.distinct(batched)
        if len(coords) > self.max_num_voxels:
            kept = (rows < self.max_num_voxels).nonzero()[:, 0]
            inside, rows = inside[kept], rows[kept]
        coords = coords[: self.max_num_voxels, 1:]
        ids = rows.new_full([len(pc)], -1).index_put_((inside,), rows)

        # Sorted by voxel, a point's slot is its distance from its voxel's first point.
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(len(coords) + 1, device=pc.device))
        slots = torch.arange(len(rows), device=pc.device) - starts[rows]
        # Row numbers, as each use of a mask would wait for the GPU.
        stored = (slots < room).nonzero()[:, 0]
        counts = starts.diff().clamp(max=room)
        voxels = pc.new_zeros(len(coords), room, pc.shape[1])
        voxels[rows[stored], slots[stored]] = pc[inside[order[stored]]]
        if empty_mean:
            used = (torch.arange(room, device=pc.device) < counts[:, None])[..., None]
            means = voxels.sum(1, keepdim=True) / counts[:, None, None]
            voxels = torch.where(used, voxels, means)
        return voxels, coords.contiguous(), counts.int(), ids


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    # A point without a voxel has the id -1, which reads this last row.
    filler = seg_res_features.new_full([1, *seg_res_features.shape[1:]], invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(seg_res_features.device)]


class _Point2VoxelCPU(Explains):
    """PointToVoxel for cumm's tensors: the real ones, or those of `tensorview.py`."""

    _LIBRARY = "spconv"
    _NDIM: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._NDIM:
            raise ValueError(
                f"{type(self).__name__}: expected {self._NDIM} voxel sizes, found {vsize_xyz}.\n"
                "Use the class for that many axes."
            )
        limits = num_point_features, max_num_voxels, max_num_points_per_voxel
        self._voxeliser = PointToVoxel(vsize_xyz, coors_range_xyz, *limits)
        self.grid_size = self._voxeliser.grid_size

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        return self._voxelise(points, clear_voxels, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        return self._voxelise(points, clear_voxels, empty_mean=True)

    def _voxelise(self, points: Any, clear_voxels: bool, empty_mean: bool) -> tuple[Any, ...]:
        if not hasattr(points, "numpy_view"):
            raise TypeError(
                f"{type(self).__name__}: expected a cumm.tensorview.Tensor, found "
                f"{type(points).__name__}.\nPass cumm.tensorview.from_numpy(array)."
            )
        found = self._voxeliser(torch.from_numpy(points.numpy()), clear_voxels, empty_mean)
        return tuple(tensorview.from_numpy(tensor.numpy()) for tensor in found)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    _NDIM = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    _NDIM = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    _NDIM = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    _NDIM = 4


def points_to_voxel(
    points: NDArray[Any],
    voxel_size: Any,
    coors_range: Any,
    coor_to_voxelidx: object,
    max_points: int = 35,
    max_voxels: int = 20000,
    full_mean: bool = False,
    block_filtering: bool = True,
    block_factor: int = 1,
    block_size: int = 8,
    height_threshold: float = 0.2,
    height_high_threshold: float = 3.0,
    pad_output: bool = False,
) -> dict[str, Any]:
    """spconv 1's, on NumPy arrays. `coor_to_voxelidx` is its scratch space, and is not needed.

    As there, the arrays have `max_voxels` rows, unless they were filtered without `pad_output`.
    """
    voxeliser = PointToVoxel(voxel_size, coors_range, None, max_voxels, max_points)
    found = _voxel_arrays(voxeliser, points, full_mean)
    if block_filtering:
        heights = height_threshold, height_high_threshold
        found = _filtered(found, voxeliser.grid_size, block_factor, block_size, *heights)
    return _counted(found, max_voxels if pad_output or not block_filtering else None)


Arrays = dict[str, NDArray[Any]]


def _voxel_arrays(voxeliser: PointToVoxel, points: NDArray[Any], full_mean: bool) -> Arrays:
    found = voxeliser(torch.from_numpy(np.array(points)), empty_mean=full_mean)
    voxels, coordinates, counts = (tensor.numpy() for tensor in found)
    used = np.arange(voxels.shape[1]) < counts[:, None]
    return {
        "voxels": voxels,
        "coordinates": coordinates,
        "num_points_per_voxel": counts,
        "voxel_point_mask": used[..., None].astype(voxels.dtype),
    }


def _filtered(
    found: Arrays, grid_zyx: list[int], factor: int, size: int, low: float, high: float
) -> Arrays:
    """The voxels around which the stored points span a height between `low` and `high`.

    A block is `factor` by `factor` columns of voxels, and `size` by `size` blocks are looked at.
    """
    factor = arguments.integer("block_filtering", "block_factor", factor)
    size = arguments.integer("block_filtering", "block_size", size)
    if len(grid_zyx) != 3 or grid_zyx[1] % factor or grid_zyx[2] % factor:
        raise ValueError(
            f"block_filtering: expected 3 axes, with multiples of {factor} voxels in x and y, "
            f"found {grid_zyx[::-1]}.\nChange block_factor, or the range."
        )
    z, used = found["voxels"][..., 2], found["voxel_point_mask"][..., 0] > 0
    rows, columns = (found["coordinates"][:, 1:] // factor).T

    def largest_nearby(values: NDArray[Any]) -> NDArray[Any]:
        # With a margin, so that the window of block (i, j) starts at (i, j).
        blocks = np.full([cells // factor + size for cells in grid_zyx[1:]], -np.inf, z.dtype)
        of_voxels = np.where(used, values, -np.inf).max(1)
        np.maximum.at(blocks, (rows + size // 2, columns + size // 2), of_voxels)
        windows = np.lib.stride_tricks.sliding_window_view(blocks, (size, size))
        largest: NDArray[Any] = windows[rows, columns].max((1, 2))
        return largest

    span = largest_nearby(z) + largest_nearby(-z)
    return {name: array[(span > low) & (span < high)] for name, array in found.items()}


def _counted(found: Arrays, rows: int | None) -> dict[str, Any]:
    """With the number of voxels, and filled up with zeros to `rows` if that is given."""
    count = len(found["voxels"])
    if rows is not None:
        found = {
            name: np.concatenate([array, np.zeros((rows - count, *array.shape[1:]), array.dtype)])
            for name, array in found.items()
        }
    return {**found, "voxel_num": count}


class _VoxelGenerator:
    """What spconv 1's two generators share. They work on NumPy arrays."""

    _full_mean = False
    _filter: tuple[int, int, float, float] | None = None  # The last arguments of `_filtered`.

    def __init__(
        self, voxel_size: Any, point_cloud_range: Any, max_num_points: int, max_voxels: int
    ) -> None:
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel, self._max_voxels = max_num_points, max_voxels
        self.grid_size = np.array(self._voxeliser(max_voxels).grid_size[::-1])

    def _voxeliser(self, max_voxels: int) -> PointToVoxel:
        room = self.max_num_points_per_voxel
        return PointToVoxel(self.voxel_size, self.point_cloud_range, None, max_voxels, room)

    def _generate(self, points: NDArray[Any], limit: int | None, pad: bool) -> dict[str, Any]:
        voxeliser = self._voxeliser(limit or self._max_voxels)
        found = _voxel_arrays(voxeliser, points, self._full_mean)
        if self._filter is not None:
            found = _filtered(found, voxeliser.grid_size, *self._filter)
        return _counted(found, voxeliser.max_num_voxels if pad else None)


class VoxelGenerator(_VoxelGenerator):
    """Returns tuples. The default is that of spconv 1.0, as 1.2.1's own fails an assertion."""

    def __init__(
        self,
        voxel_size: Any,
        point_cloud_range: Any,
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
    ) -> None:
        super().__init__(voxel_size, point_cloud_range, max_num_points, max_voxels)
        self._full_mean = full_mean

    def generate(self, points: NDArray[Any], max_voxels: int | None = None) -> tuple[Any, ...]:
        found = self._generate(points, max_voxels, pad=False)
        return found["voxels"], found["coordinates"], found["num_points_per_voxel"]

    def generate_multi_gpu(
        self, points: NDArray[Any], max_voxels: int | None = None
    ) -> tuple[Any, ...]:
        found = self._generate(points, max_voxels, pad=True)
        return found["voxels"], found["coordinates"], found["num_points_per_voxel"]


class VoxelGeneratorV2(_VoxelGenerator):
    """Returns dicts."""

    def __init__(
        self,
        voxel_size: Any,
        point_cloud_range: Any,
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        block_factor: int = 8,
        block_size: int = 3,
        height_threshold: float = 0.1,
        height_high_threshold: float = 2.0,
    ) -> None:
        super().__init__(voxel_size, point_cloud_range, max_num_points, max_voxels)
        self._full_mean = full_mean
        if block_filtering:
            self._filter = block_factor, block_size, height_threshold, height_high_threshold

    def generate(self, points: NDArray[Any], max_voxels: int | None = None) -> dict[str, Any]:
        return self._generate(points, max_voxels, pad=False)

    def generate_multi_gpu(
        self, points: NDArray[Any], max_voxels: int | None = None
    ) -> dict[str, Any]:
        return self._generate(points, max_voxels, pad=True)
