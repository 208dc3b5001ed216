"""spconv's voxelisers, which keep a fixed number of points for each voxel."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gridkit.compat._names import Explains, refuse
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


class VoxelGeneratorV2:
    """spconv 1's, on NumPy arrays. OpenPCDet takes it in place of one that needs cumm."""

    def __init__(
        self,
        voxel_size: Any,
        point_cloud_range: Any,
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
    ) -> None:
        if full_mean or block_filtering:
            refuse("VoxelGeneratorV2", "full_mean or block_filtering", "Use PointToVoxel.")
        self.voxel_size = np.array(voxel_size, np.float32)
        self.point_cloud_range = np.array(point_cloud_range, np.float32)
        self.max_num_points_per_voxel, self._max_voxels = max_num_points, max_voxels
        self.grid_size = np.array(self._voxeliser(max_voxels).grid_size[::-1])

    def _voxeliser(self, max_voxels: int) -> PointToVoxel:
        room = self.max_num_points_per_voxel
        return PointToVoxel(self.voxel_size, self.point_cloud_range, None, max_voxels, room)

    def generate(self, points: NDArray[Any], max_voxels: int | None = None) -> dict[str, Any]:
        found = self._voxeliser(max_voxels or self._max_voxels)(torch.from_numpy(np.array(points)))
        names = "voxels", "coordinates", "num_points_per_voxel"
        arrays = {name: tensor.numpy() for name, tensor in zip(names, found, strict=True)}
        return arrays | {"voxel_num": len(found[0])}
