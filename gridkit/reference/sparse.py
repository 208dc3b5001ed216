"""Twins of the sparse operators, on plain tensors. A dictionary stands in for the hash table."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gridkit.reference.grid import widen

Site = tuple[int, ...]


def _sites(coords: Tensor) -> list[Site]:
    return [tuple(row) for row in coords.tolist()]


def _distinct(sites: Iterable[Site], like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    def inside(site: Site) -> bool:
        return shape is None or all(0 <= c < n for c, n in zip(site[1:], shape, strict=True))

    in_first_order = list(dict.fromkeys(filter(inside, sites)))
    return like.new_tensor(in_first_order).view(-1, like.shape[1])


def _under(coarse: Tensor, offset: Tensor, stride: Sequence[int]) -> Tensor:
    return coarse * coarse.new_tensor([1, *stride]) + pad(offset, (1, 0))


def strided_sites(coords: Tensor, stride: Sequence[int]) -> Tensor:
    return _distinct(_sites(coords // coords.new_tensor([1, *stride])), coords)


def window_sites(
    coords: Tensor, offsets: Tensor, stride: Sequence[int], shape: Sequence[int] | None = None
) -> Tensor:
    moved = torch.cat([coords - pad(offset, (1, 0)) for offset in offsets])
    steps = moved.new_tensor([1, *stride])
    return _distinct(_sites(moved[(moved % steps == 0).all(1)] // steps), coords, shape)


def generated_sites(
    coords: Tensor, offsets: Tensor, stride: Sequence[int], shape: Sequence[int] | None = None
) -> Tensor:
    return _distinct(_sites(torch.cat([_under(coords, o, stride) for o in offsets])), coords, shape)


def neighbors(fine: Tensor, coarse: Tensor, offsets: Tensor, stride: Sequence[int]) -> Tensor:
    """`[K, M]`: the row of `fine` at each offset of each coarse site, or -1."""
    rows = {site: row for row, site in enumerate(_sites(fine))}
    wanted = (_sites(_under(coarse.long(), offset, stride)) for offset in offsets)
    table = [[rows.get(site, -1) for site in sites] for sites in wanted]
    return fine.new_tensor(table, dtype=torch.int64)


def inverse(table: Tensor, rows: int) -> Tensor:
    result = table.new_full((len(table), rows), -1, dtype=torch.int64)
    offset, column = (table >= 0).nonzero(as_tuple=True)
    return result.index_put_((offset, table[offset, column]), column)


def _gathered(features: Tensor, table: Tensor) -> Tensor:
    """`[K, M, C]`. Row -1 is a row of zeros."""
    return pad(widen(features), (0, 0, 0, 1))[table]


def convolve(features: Tensor, weight: Tensor, table: Tensor, bias: Tensor | None = None) -> Tensor:
    groups = features.shape[1] // weight.shape[1]
    inputs = _gathered(features, table).unflatten(2, (groups, -1))
    weights = widen(weight).unflatten(2, (groups, -1))
    # k: offset, m: output row, g: group, i and o: its input and output channels.
    out = torch.einsum("kmgi,kigo->mgo", inputs, weights).flatten(1)
    return (out if bias is None else out + widen(bias)).to(features.dtype)


def pool(features: Tensor, table: Tensor, how: str) -> Tensor:
    inputs, exists = _gathered(features, table), (table >= 0)[..., None]
    if how == "max":
        first_best = torch.where(exists, inputs, -torch.inf).argmax(0, keepdim=True)
        return inputs.gather(0, first_best)[0].to(features.dtype)
    count = exists.sum(0).clamp(min=1) if how == "mean" else 1
    return (inputs.sum(0) / count).to(features.dtype)


def reduce(features: Tensor, target: Tensor, count: int, how: str) -> Tensor:
    """Pooling, where each window is the rows that have one target."""
    members: list[list[int]] = [[] for _ in range(count)]
    for row, owner in enumerate(target.tolist()):
        members[owner].append(row)
    layers = list(itertools.zip_longest(*members, fillvalue=-1)) or [(-1,) * count]
    table = features.new_tensor(layers[:1] if how == "first" else layers, dtype=torch.int64)
    return pool(features, table, how)


def voxelize(
    points: Tensor, voxel_size: float, features: Tensor, batch: Tensor, how: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The features, the coordinates, and each point's row."""
    wide = widen(points.detach())
    cells = torch.cat(
        [batch[:, None], (wide / torch.full_like(wide, voxel_size)).floor().long()], 1
    )
    coords, axes = _distinct(_sites(cells), cells), points.shape[1]
    rows = neighbors(coords, cells, cells.new_zeros(1, axes), [1] * axes)[0]
    return reduce(features, rows, len(coords), how), coords, rows


def corner_weights(positions: Tensor, exists: Tensor, normalize: bool = True) -> Tensor:
    """For positions `[N, D]` in cells, those of the corners `[N, 2^D]` that exist."""
    weights = positions.new_ones(positions.shape[0], 1)
    # Each axis splits every weight so far between its lower and its upper corner.
    for upper in (positions - positions.detach().floor()).unbind(1):
        shares = torch.stack([1 - upper, upper], 1)
        weights = (weights[:, :, None] * shares[:, None]).flatten(1)
    weights = weights * exists
    total = weights.sum(1, keepdim=True)
    return weights / torch.where(total > 0, total, 1) if normalize else weights


def trilinear(
    features: Tensor, coords: Tensor, points: Tensor, size: float, batch: Tensor
) -> Tensor:
    axes, wide = points.shape[1], widen(points)
    position = wide / torch.full_like(wide, size) - 0.5
    cell = position.detach().floor()
    corners = torch.tensor(list(itertools.product((0, 1), repeat=axes)), device=points.device)
    table = neighbors(coords, torch.cat([batch[:, None], cell.long()], 1), corners, [1] * axes)
    weights = torch.where(corners[:, None] == 1, position - cell, 1 - (position - cell)).prod(2)
    weights = weights * (table >= 0)
    weights = weights / torch.where(weights.sum(0) > 0, weights.sum(0), 1)
    return (weights[..., None] * _gathered(features, table)).sum(0).to(features.dtype)


def batch_norm(
    features: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    statistics: tuple[Tensor, Tensor] | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """With the given mean and variance, or else with those of the rows."""
    values = widen(features)
    mean, variance = statistics or (values.mean(0), values.var(0, correction=0))
    out = (values - mean) * ((variance + eps).rsqrt() * (1 if weight is None else weight))
    out = out if bias is None else out + bias
    out = out if residual is None else widen(out.to(features.dtype)) + residual
    return (out.relu() if relu else out).to(features.dtype)
