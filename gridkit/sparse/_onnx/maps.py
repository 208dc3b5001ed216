"""The operators that build maps. A table `[K, M]` has its columns in the order of the rows."""

import math
from collections.abc import Sequence

import numpy as np

from gridkit.sparse._onnx import search
from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import (
    INT32,
    INT64,
    Array,
    Size,
    arange,
    checked,
    concat,
    constant,
    full,
    op,
    shared,
    size,
)
from gridkit.sparse._onnx.sites import Columns, columns_of
from gridkit.sparse._ops.sites import COORDINATE_LIMIT, Integers

Entries = tuple[Array, Array, Array]  # Of a table: their offsets, their columns and their rows.


def _table(entries: Sequence[Entries], offsets: int, width: Array) -> Array:
    places = concat([numbers * width + columns for numbers, columns, _ in entries])
    rows = concat([rows for _, _, rows in entries])
    return full([width * offsets], -1, INT32).put(places, rows).reshape(offsets, width)


def _map(entries: Sequence[Entries], offsets: int, width: Size, packs: bool) -> tuple[Array, Array]:
    assert not packs  # No trace asks for that: see may_pack.
    return _table(entries, offsets, size(width)), arange(width, INT32)


def _located(places: Array, width: Array) -> tuple[Array, Array]:
    """The lines and the columns of places in a flattened table."""
    lines = places / width.at_least(1)
    return lines, places - lines * width


def entries_of(table: Array) -> Entries:
    """Those that exist, by offset and then by column."""
    flat = table.reshape(-1)
    places = (flat >= 0).nonzero()
    return *_located(places, table.size(1)), flat[places].to(INT64)


def _unpacked(packed: Array, width: int) -> Array:
    """See "Packed maps" in docs/kernels.md."""
    offsets, flat = packed.shape[0], packed.reshape(-1)
    marks = offsets * math.ceil(width / 32)
    bits = flat[arange(marks) * 2].to(INT64).unsqueeze(1)
    exists = op("BitwiseAnd", bits, 2 ** np.arange(32)).reshape(offsets, -1) > 0
    places = exists.take(arange(width), axis=1).reshape(-1).nonzero()
    rows = flat[arange(places.size()) + 2 * marks]
    return full([offsets * width], -1, INT32).put(places, rows).reshape(offsets, width)


@shared
def by_rows(table: Array, order: Array) -> Array:
    """A map that an eager call left with a model's own sites may be packed, or sorted for a GPU."""
    if len(order.shape) == 2:
        return _unpacked(table, order.shape[0])
    if (node := order.origin().producer()) is not None and node.op_type == "Range":
        return table
    return table.take(order.put(order, arange(order.size())), axis=1)


def _scaled(axis: Array, side: int, farthest: int) -> Array:
    """Those that are out of every site's reach stay so, but do not overflow their key."""
    if side == 1:
        return axis
    limit = (COORDINATE_LIMIT + farthest) // side + 1
    return (
        op("Clip", axis.to(INT32), *(constant(n, INT32) for n in (-limit, limit))).to(INT64) * side
    )


def _search(fine: Columns, coarse: Columns, offsets: np.ndarray, stride: Integers) -> Entries:
    farthest = int(np.abs(offsets).max())
    axes = [_scaled(axis, side, farthest) for axis, side in zip(coarse[1:], stride, strict=True)]
    wanted = search.moved(search.keys_of([coarse[0], *axes]), offsets)
    places, rows = search.matches(search.keys_of(fine), wanted)
    return *_located(places, coarse[0].size()), rows


def _mirrored(sites: Columns, offsets: np.ndarray, mirror: Integers) -> list[Entries]:
    """One search serves an offset and its opposite, and the centre needs none."""
    entries = []
    if half := [k for k, opposite in enumerate(mirror) if k < opposite]:
        numbers, columns, rows = _search(sites, sites, offsets[half], [1] * offsets.shape[1])
        entries.append((constant(half)[numbers], columns, rows))
        entries.append((constant([mirror[k] for k in half])[numbers], rows, columns))
    if (centre := centre_of(mirror)) is not None:
        own = arange(sites[0].size())
        entries.append((constant(centre), own, own))
    return entries


def centre_of(mirror: Integers | None) -> int | None:
    """The offset at which each row reads itself."""
    return next((k for k, opposite in enumerate(mirror or ()) if k == opposite), None)


@translates("sparse_neighbors")
def _neighbors(
    fine: Array,
    coarse: Array,
    offsets: Integers,
    stride: Integers,
    mirror: Integers | None,
    packs: bool,
    sort_from: int = 0,
) -> tuple[Array, Array]:
    steps = np.reshape(offsets, (-1, len(stride)))
    if mirror:
        entries = _mirrored(columns_of(fine), steps, mirror)
    else:
        entries = [_search(columns_of(fine), columns_of(coarse), steps, stride)]
    return _map(entries, len(steps), coarse.size(), packs)


@translates("sparse_parent_map")
def _parent_map(
    parents: Array,
    offset_of: Integers,
    coarse_rows: Size,
    upwards: bool,
    packs: bool,
    sort_from: int = 0,
) -> tuple[Array, Array]:
    owners, positions = columns_of(parents)
    fine = (owners >= 0).nonzero()
    numbers, coarse = constant(offset_of)[positions[fine]], owners[fine]
    if upwards:
        return _map([(numbers, fine, coarse)], len(offset_of), parents.size(), packs)
    return _map([(numbers, coarse, fine)], len(offset_of), coarse_rows, packs)


@translates("sparse_invert")
def _invert(
    table: Array, order: Array, rows: Size, packs: bool, sort_from: int = 0
) -> tuple[Array, Array]:
    numbers, targets, sources = entries_of(by_rows(table, order))
    return _map([(numbers, sources, targets)], table.shape[0], rows, packs)


@translates("sparse_find")
def find(sites: Array, cells: Array, offsets: Integers) -> Array:
    axes = sites.shape[1] - 1
    steps = np.reshape(offsets, (-1, axes))
    entries = _search(columns_of(sites), columns_of(cells), steps, [1] * axes)
    return _table([entries], len(steps), cells.size()).to(INT64)


@translates("sparse_align")
def _align(sites: Array, wanted: Array, where: str = "cat") -> Array:
    rows = find(sites, wanted, [0] * (sites.shape[1] - 1)).take(0)
    is_right = concat([rows >= 0, sites.size().equals(wanted.size())])
    return checked(rows, is_right, f"{where} expected tensors on the same sites")
