"""Plain-PyTorch versions of gridkit's operators, written for speed, to measure against."""

import math

import torch
from torch import Tensor


def gridding(points: Tensor, scale: int) -> Tensor:
    """Eight index_add_ calls over the whole batch. Autograd gives the gradient."""
    batch = len(points)
    position = points.movedim(-1, 0).contiguous() * (scale / 2)
    cell = position.detach().floor()
    upper = position - cell
    lower = 1 - upper
    vertex = cell.long() + scale // 2
    # The share beyond the last vertex gets a weight of zero and a valid index.
    upper = upper * (vertex < scale - 1)
    strides = torch.tensor([scale * scale, scale, 1], device=points.device)[:, None, None]
    offsets = [(v.clamp(max=scale - 1) * strides).unbind() for v in (vertex, vertex + 1)]
    weights = lower.unbind(), upper.unbind()
    item = torch.arange(batch, device=points.device)[:, None] * scale**3
    real = (points != 0).any(-1)
    grid = points.new_zeros(batch * scale**3)
    for i in (0, 1):
        index_x, weight_x = item + offsets[i][0], weights[i][0] * real
        for j in (0, 1):
            index_xy, weight_xy = index_x + offsets[j][1], weight_x * weights[j][1]
            for k in (0, 1):
                index, weight = index_xy + offsets[k][2], weight_xy * weights[k][2]
                grid.index_add_(0, index.flatten(), weight.flatten())
    return grid.view(batch, scale, scale, scale)


Pairs = list[tuple[int, Tensor, Tensor]]  # For each offset but the centre: its row, from, to.


def pairs(coords: Tensor, offsets: Tensor) -> Pairs:
    """The map of a symmetric kernel: packed keys, one sort, and a search for each mirrored pair."""
    reach = int(offsets.abs().max())
    shifted = coords.long() - coords.amin(0) + reach
    sides = (shifted.amax(0) + reach + 1).tolist()
    steps = torch.tensor([math.prod(sides[axis + 1 :]) for axis in range(len(sides))])
    keys, rows = (shifted * steps.to(coords.device)).sum(1).sort()
    found = []
    for k, step in enumerate((offsets[: len(offsets) // 2] * steps[1:]).sum(1).tolist()):
        wanted = keys + step
        at = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        hits = (keys[at] == wanted).nonzero()[:, 0]
        source, target = rows[at[hits]], rows[hits]
        found += [(k, source, target), (len(offsets) - 1 - k, target, source)]
    return found


def convolve(features: Tensor, weight: Tensor, found: Pairs) -> Tensor:
    out = features @ weight[len(weight) // 2]
    for k, source, target in found:
        out.index_add_(0, target, features.index_select(0, source) @ weight[k])
    return out
