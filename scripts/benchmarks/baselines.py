"""Plain-PyTorch versions of gridkit's operators, written for speed, to measure against."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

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


def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    distances = torch.cdist(a, b)
    return distances.min(2).values.square().mean() + distances.min(1).values.square().mean()


class Style(NamedTuple):
    """Which is fastest depends on the width and on whether the map is kept, so all are tried."""

    ordered: bool  # Pairs in the order of their output rows. That costs the map, and helps caches.
    copies: bool  # Gather, add and index_copy_, in place of index_add_.


STYLES = [Style(ordered, copies) for ordered in (True, False) for copies in (False, True)]


class Map(NamedTuple):
    pairs: list[tuple[int, Tensor, Tensor]]  # For each offset but the centre: its row, from, to.
    centre: int | None
    rows_in: int
    rows_out: int
    copies: bool

    def inverse(self) -> "Map":
        back = [(k, target, source) for k, source, target in self.pairs]
        return self._replace(pairs=back, rows_in=self.rows_out, rows_out=self.rows_in)


def _keys(coords: Tensor) -> tuple[Tensor, list[int]]:
    """One integer for each site, with room for a neighbour on each side, and each axis's step."""
    shifted = coords.long() - coords.amin(0) + 1
    sides = (shifted.amax(0) + 2).tolist()
    steps = [math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
    return (shifted * shifted.new_tensor(steps)).sum(1), steps


def submanifold(coords: Tensor, style: Style) -> Map:
    """3x3x3: packed keys, one sort, and one search for each offset and its mirror."""
    keys, (_, *steps) = _keys(coords)
    keys, rows = keys.sort()
    found = []
    for k, offset in enumerate(list(itertools.product((-1, 0, 1), repeat=3))[:13]):
        wanted = keys + sum(map(operator.mul, offset, steps))
        at = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        hits = (keys[at] == wanted).nonzero()[:, 0]
        source, target = rows[at[hits]], rows[hits]
        if style.ordered:
            source_of = torch.full_like(rows, -1).index_copy_(0, target, source)
            target = (source_of >= 0).nonzero()[:, 0]
            source = source_of[target]
        found += [(k, source, target), (26 - k, target, source)]
    return Map(found, 13, len(rows), len(rows), style.copies)


def halved(coords: Tensor, style: Style) -> tuple[Tensor, Map]:
    """2x2x2 with stride 2: the coarse sites, and the map to them."""
    cells = torch.cat([coords[:, :1], coords[:, 1:] >> 1], 1)
    keys, parents = _keys(cells)[0].unique(return_inverse=True)
    coarse = cells.new_empty(len(keys), 4).index_copy_(0, parents, cells)
    corners = ((coords[:, 1:] & 1) * coords.new_tensor([4, 2, 1])).sum(1)
    children = [(corners == k).nonzero()[:, 0] for k in range(8)]
    found = [(k, rows, parents[rows]) for k, rows in enumerate(children)]
    return coarse, Map(found, None, len(coords), len(coarse), style.copies)


def _room(found: Map, like: Tensor, *widths: int) -> list[Tensor]:
    """Buffers that all offsets share, as fresh memory for each would cost page faults."""
    most = max(len(source) for _, source, _ in found.pairs)
    return [like.new_empty(most, width) for width in widths]


def _add_rows(out: Tensor, rows: Tensor, values: Tensor, spare: Tensor, copies: bool) -> None:
    if copies:
        out.index_copy_(0, rows, values.add_(torch.index_select(out, 0, rows, out=spare)))
    else:
        out.index_add_(0, rows, values)


class _Convolve(torch.autograd.Function):
    """The backward pass is written out, as autograd's would be slower."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, found: Map) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.found, (_, before, after) = found, weight.shape
        centre = found.centre
        out = (
            features.new_zeros(found.rows_out, after)
            if centre is None
            else features @ weight[centre]
        )
        buffers = _room(found, features, before, after, after * found.copies)
        for k, source, target in found.pairs:
            taken, products, spare = (buffer[: len(source)] for buffer in buffers)
            torch.mm(torch.index_select(features, 0, source, out=taken), weight[k], out=products)
            _add_rows(out, target, products, spare, found.copies)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (features, weight), found, centre = ctx.saved_tensors, ctx.found, ctx.found.centre
        grad_in, grad_weight = None, torch.empty_like(weight)
        if ctx.needs_input_grad[0]:
            grad_in = torch.zeros_like(features) if centre is None else grad_out @ weight[centre].T
        if centre is not None:
            torch.mm(features.T, grad_out, out=grad_weight[centre])
        _, before, after = weight.shape
        buffers = _room(found, features, before, after, before * found.copies)
        for k, source, target in found.pairs:
            taken, gradients, spare = (buffer[: len(source)] for buffer in buffers)
            torch.index_select(grad_out, 0, target, out=gradients)
            torch.mm(
                torch.index_select(features, 0, source, out=taken).T, gradients, out=grad_weight[k]
            )
            if grad_in is not None:
                _add_rows(
                    grad_in,
                    source,
                    torch.mm(gradients, weight[k].T, out=taken),
                    spare,
                    found.copies,
                )
        return grad_in, grad_weight, None


def convolve(features: Tensor, weight: Tensor, found: Map) -> Tensor:
    out: Tensor = _Convolve.apply(features, weight, found)
    return out


class Level:
    """Sites, with the maps that a network builds on them once."""

    def __init__(self, coords: Tensor, style: Style, finer: "Level | None" = None) -> None:
        self.coords, self.style, self.finer = coords, style, finer

    @functools.cached_property
    def same(self) -> Map:
        return submanifold(self.coords, self.style)

    @functools.cached_property
    def down(self) -> tuple[Tensor, Map]:
        return halved(self.coords, self.style)


class Layer(torch.nn.Module):
    """A convolution that is "same", "down" or "up", on features and their level."""

    def __init__(self, kind: str, weight: Tensor) -> None:
        super().__init__()
        self.kind, self.weight = kind, torch.nn.Parameter(weight.clone())

    def forward(self, x: tuple[Tensor, Level]) -> tuple[Tensor, Level]:
        features, level = x
        if self.kind == "same":
            found = level.same
        elif self.kind == "down":
            coarse, found = level.down
            level = Level(coarse, level.style, level)
        else:
            assert level.finer is not None
            level = level.finer
            found = level.down[1].inverse()
        return convolve(features, self.weight, found), level
