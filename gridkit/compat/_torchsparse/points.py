"""The functions with which models move features between points and voxels."""

import math
from typing import Any

import torch
from torch import Tensor

from gridkit.compat._torchsparse import helpers
from gridkit.compat._torchsparse.helpers import check_integers
from gridkit.native import arguments, memory
from gridkit.sparse import engine

# Of the 64-bit FNV-1a hash. The basis is written as the int64 with its bits.
_BASIS = 0xCBF29CE484222325 - 2**64
_PRIME = 0x100000001B3


def hashed(coords: Tensor, offsets: Tensor | None, batch_is_last: bool) -> Tensor:
    """TorchSparse 2.1's values, since models order their voxels by them. `[N]` or `[K, N]`."""
    check_integers("sphash", "coords", coords, "N", 4)
    columns = list(coords.long().unbind(1))
    if offsets is not None:
        check_integers("sphash", "offsets", offsets, "K", 3)
        arguments.same_device("sphash", coords=coords, offsets=offsets)
        for axis, column_of_axis in enumerate((0, 1, 2) if batch_is_last else (1, 2, 3)):
            columns[column_of_axis] = columns[column_of_axis] + offsets[:, axis, None]
    hashes = torch.full_like(columns[0], _BASIS)
    for column in columns:
        hashes = (hashes ^ (column & 0xFFFFFFFF)) * _PRIME
    return hashes


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """The first row of each query in `references`, or -1."""
    check_integers("sphashquery", "queries", queries)
    check_integers("sphashquery", "references", references, "N")
    arguments.same_device("sphashquery", queries=queries, references=references)
    queries = queries.long().contiguous()
    ordered, rows = references.long().sort(stable=True)
    places = torch.searchsorted(ordered, queries)
    # A query beyond them all finds one more entry, which has no row.
    ordered, rows = (torch.nn.functional.pad(each, (0, 1), value=-1) for each in (ordered, rows))
    return torch.where(ordered[places] == queries, rows[places], -1)


def _below(where: str, rows: Tensor, count: int) -> Tensor:
    return engine.unless(
        rows >= count,
        rows,
        f"{where}: expected indices below the number of voxels",
        lambda: (
            f"{int(rows.max()):,} for {count:,} voxels.\nQuery the voxels of this tensor's "
            "stride, and use -1 for a point that has none."
        ),
    )


def spcount(coords: Tensor, num: int | Tensor) -> Tensor:
    """How often each of `num` rows is named. Negative entries name none."""
    check_integers("spcount", "the indices", coords, "N")
    count = arguments.integer("spcount", "num", num, 0, 2**31 - 1)
    shifted = (_below("spcount", coords, count).long() + 1).clamp(min=0)
    counts = shifted.new_zeros(count + 1).scatter_add(0, shifted, torch.ones_like(shifted))
    return counts[1:].int()


def _check_features(where: str, feats: Tensor) -> None:
    arguments.tensor(where, "feats", feats)
    arguments.floats(where, "feats", feats, "N", "C")


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """The sum of each voxel's points, over its count. `coords` holds each point's voxel, or -1."""
    where = "spvoxelize"
    _check_features(where, feats)
    check_integers(where, "the indices", coords, feats.shape[0])
    check_integers(where, "counts", counts, "M")
    arguments.same_device(where, feats=feats, indices=coords, counts=counts)
    count = counts.shape[0]
    coords = _below(where, coords, count)
    wide = feats.to(memory.wide(feats.dtype))
    total, sizes = engine.reduce_rows(wide, coords.long(), count, "sum"), counts[:, None]
    return torch.where(sizes > 0, total / sizes.clamp(min=1), 0).to(feats.dtype)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each point's 8 corners. `coords` holds their rows, or -1."""
    where = "spdevoxelize"
    _check_features(where, feats)
    check_integers(where, "the indices", coords, "N", 8)
    arguments.tensor(where, "weights", weights)
    arguments.floats(where, "weights", weights, coords.shape[0], 8)
    arguments.same_device(where, feats=feats, indices=coords, weights=weights)
    coords = _below(where, coords, feats.shape[0])
    # As in TorchSparse, the weights get no gradient.
    return engine.blend_rows(feats, coords, weights.detach())


def trilinear_weights(coords: Tensor, rows: Tensor, scale: float) -> Tensor:
    """`[N, 8]`, with z fastest. The corners that exist share the weight of those that do not."""
    where = "calc_ti_weights"
    arguments.tensor(where, "coords", coords)
    if coords.dim() != 2 or coords.shape[1] < 3:
        arguments.shaped(where, "coords", coords, "N", 3)
    engine.check_row_count(where, "idx_query", rows, coords.shape[0], "points")
    arguments.same_device(where, coords=coords, idx_query=rows)
    if not scale > 0:
        raise ValueError(f"{where}: expected a scale above 0, found {scale}.")
    position = coords[:, :3].detach()
    position = position if position.dtype == torch.float64 else position.float()
    upper = (position - (position / scale).floor() * scale) / scale
    x, y, z = torch.stack([1 - upper, upper], 2).unbind(1)
    weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)
    weights = weights.masked_fill(rows == -1, 0)
    return weights / (weights.sum(1, keepdim=True) + 1e-8)


class GPUHashTable:
    """2.1's table, on any device. A lookup gives each key's row + 1, or 0.

    It takes a capacity, or tensors to keep its keys and values in. Two tables on the same tensors
    have the same contents, but gridkit lays these out in its own way: from the start, as they came.
    """

    _BLOCK = 128  # Results are padded to a multiple of this many rows.

    def __init__(self, keys: int | Tensor, vals: Tensor | None = None) -> None:
        if isinstance(keys, Tensor) and vals is not None:
            check_integers("GPUHashTable", "keys", keys, "N")
            check_integers("GPUHashTable", "vals", vals, len(keys))
            if keys.dtype != torch.int64:
                raise TypeError(f"GPUHashTable: expected int64 keys, found {keys.dtype}.")
        else:
            capacity = arguments.integer("GPUHashTable", "the capacity", keys, 0, 2**31 - 1)
            keys, vals = torch.zeros(capacity).long(), torch.zeros(capacity).int()
        self._keys, self._vals = keys, vals

    def _filled(self, like: Tensor) -> int:
        """The number of entries. A table that was given a capacity has no device until used."""
        self._keys, self._vals = self._keys.to(like.device), self._vals.to(like.device)
        return int(self._vals.count_nonzero())

    def insert_vals(self, keys: Tensor) -> None:
        check_integers("insert_vals", "keys", keys, "N")
        start = self._filled(keys)
        end = start + len(keys)
        if end > len(self._keys):
            raise ValueError(
                f"GPUHashTable: expected at most {len(self._keys):,} keys, found {end:,}.\n"
                "Make the table larger."
            )
        self._keys[start:end] = keys
        self._vals[start:end] = torch.arange(1, len(keys) + 1, device=keys.device)

    def insert_coords(self, coords: Tensor) -> None:
        """Takes x, y, z, batch."""
        self.insert_vals(hashed(coords, None, batch_is_last=True))

    def lookup_vals(self, keys: Tensor) -> Tensor:
        check_integers("lookup_vals", "keys", keys)
        count = self._filled(keys)
        # Newest first, so that a key that was inserted again has its later value.
        rows = sphashquery(keys, self._keys[:count].flip(0))
        values = torch.cat([self._vals.new_zeros(1), self._vals[:count].flip(0)])[rows + 1].int()
        padding = values.new_zeros(-len(values) % self._BLOCK, *values.shape[1:])
        return torch.cat([values, padding])

    def lookup_coords(
        self, coords: Tensor, kernel_sizes: Tensor, strides: Tensor, kernel_volume: Any
    ) -> Tensor:
        """For `coords * strides + offset`, with a column for each of the kernel's offsets."""
        where = "lookup_coords"
        check_integers(where, "coords", coords, "N", 4)
        size = helpers.triple(where, "kernel_sizes", helpers.make_ntuple(kernel_sizes, 3))
        stride = helpers.triple(where, "strides", helpers.make_ntuple(strides, 3))
        if kernel_volume != math.prod(size):
            raise ValueError(
                f"{where}: expected a kernel_volume of {math.prod(size)}, found {kernel_volume}."
            )
        offsets = helpers.get_kernel_offsets(size, device=coords.device)
        corners = coords * engine.integers([*stride, 1], coords)
        return self.lookup_vals(hashed(corners, offsets, batch_is_last=True).T)
