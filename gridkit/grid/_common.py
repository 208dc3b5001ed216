"""What the gridding operators share."""

import math

import torch
from torch import Tensor

from gridkit.native import arguments, memory
from gridkit.native.launch import launch, runs_cuda_code

# As in csrc/grid/bricks.h.
_CROWD = 128
_SHORT_SUM = 8 * _CROWD


def fixed_order(kernel: str, points: Tensor, **options: int) -> tuple[Tensor | None, Tensor | None]:
    """The sorted keys and their order where a CUDA scatter must repeat its bits, else nothing."""
    if not (torch.are_deterministic_algorithms_enabled() and runs_cuda_code(points.device)):
        return None, None
    keys = memory.empty(kernel, points.shape[:2], points, torch.int64)
    launch(kernel, points=points, keys=keys, **options)
    keys, order = keys.sort(dim=1, stable=True)
    return keys, order


def room_for_crowds(where: str, points: Tensor, grid: Tensor, width: int = 2) -> Tensor | None:
    """Scratch for CUDA's atomics on float32, where a point adds to `width**3` vertices of `grid`.

    `Crowds` in csrc/grid/lattice_cuda.h lays it out.
    """
    batch, count, _ = points.shape
    atomics = runs_cuda_code(grid.device) and not torch.are_deterministic_algorithms_enabled()
    if count <= _SHORT_SUM or grid.dtype != torch.float32 or not atomics:
        return None
    bricks = math.prod(side // width + 2 for side in grid.shape[-3:])
    patches = batch * min(count // _CROWD, bricks)
    sums = patches * (2 * width - 1) ** 3 * math.prod(grid.shape[1:-3])
    words = 1 + patches + sums + math.ceil(batch * bricks / 2)
    return memory.empty(where, [words], grid, torch.float64)


def cube_side(where: str, name: str, grid: Tensor, *leading: int | str) -> int:
    arguments.floats(where, name, grid, *leading, "S", "S", "S")
    side = grid.shape[-1]
    if side < 1 or grid.shape[-2] != side or grid.shape[-3] != side:
        raise ValueError(
            f"{where}: expected the last three axes of {name} to have one size above 0, found "
            f"{list(grid.shape)}.\nPad it to a cube."
        )
    return side


def cloud_pair(where: str, **clouds: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both in the dtype to compute in, and the dtype of their loss."""
    batch: int | str = "B"
    for name, cloud in clouds.items():
        arguments.tensor(where, name, cloud)
        arguments.floats(where, name, cloud, batch, "N", 3)
        batch = cloud.shape[0]
    arguments.same_device(where, **clouds)
    one, other = clouds.values()
    dtype = torch.promote_types(one.dtype, other.dtype)
    return one.to(memory.wide(dtype)), other.to(memory.wide(dtype)), dtype
