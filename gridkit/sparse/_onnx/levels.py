"""The operators that make the sites of a new level, in the order of first appearance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridkit.sparse._onnx import search
from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import INT64, Array, Size, all_of, arange, checked, constant, full
from gridkit.sparse._onnx.sites import Columns, columns_of, coords_of, in_range, in_shape
from gridkit.sparse._ops.levels import Rule
from gridkit.sparse._ops.sites import RANGE, Integers


class _Reached(NamedTuple):
    """The sites that all rows reach at the first offset, then at the second, with repeats."""

    columns: Columns
    offsets: Array
    rows: Array


def distinct(columns: Columns) -> tuple[Array, Array, Array]:
    """The sites, each row's site, and each site's first row."""
    first_of_row = search.first_equal(search.keys_of(columns))
    is_first = first_of_row.equals(arange(first_of_row.size()))
    firsts = is_first.nonzero()
    rows = is_first.to(INT64).cumsum(exclusive=True)[first_of_row]
    return coords_of([column[firsts] for column in columns]), rows, firsts


def _reached(
    coords: Array, offsets: Integers, stride: Integers, shape: Sequence[Size] | None, rule: int
) -> _Reached:
    items, *axes = columns_of(coords)
    count, steps = items.size(), np.reshape(offsets, (-1, len(stride))).T
    if rule == Rule.WINDOW:  # A window holds a site at the offsets that have its remainders.
        each_axis = zip(axes, steps, stride, strict=True)
        fits = [(axis % side).equals(step[:, None] % side) for axis, step, side in each_axis]
        pairs = all_of(fits).reshape(-1).nonzero()
    else:
        pairs = arange(count * steps.shape[1])
    numbers = pairs / count.at_least(1)
    rows = pairs - numbers * count
    moved = []
    for axis, step, side in zip(axes, steps, stride, strict=True):
        given, offset = axis[rows], constant(step)[numbers]
        moved.append(given * side + offset if rule == Rule.GENERATE else (given - offset) // side)
    if shape is None:
        message = f"a layer expected to reach coordinates {RANGE}"
        return _Reached([checked(items[rows], in_range(moved), message), *moved], numbers, rows)
    kept = in_shape(moved, shape).nonzero()
    rows = rows[kept]
    return _Reached([items[rows], *(axis[kept] for axis in moved)], numbers[kept], rows)


@translates("sparse_distinct")
def _distinct(coords: Array) -> tuple[Array, Array, Array]:
    return distinct(columns_of(coords))


@translates("sparse_reach")
def _reach(
    coords: Array, offsets: Integers, stride: Integers, shape: Sequence[Size] | None, rule: int
) -> Array:
    return distinct(_reached(coords, offsets, stride, shape, rule).columns)[0]


@translates("sparse_parents")
def _parents(
    coords: Array, offsets: Integers, stride: Integers, shape: Sequence[Size] | None, rule: int
) -> tuple[Array, Array]:
    reached = _reached(coords, offsets, stride, shape, rule)
    sites, parents, _ = distinct(reached.columns)
    positions = reached.offsets
    if rule == Rule.FLOOR:  # Its one offset is number 0.
        for fine, coarse, side in zip(
            columns_of(coords)[1:], reached.columns[1:], stride, strict=True
        ):
            positions = positions * side + fine[reached.rows] - coarse * side
    none = full([coords.size()], -1)
    return sites, coords_of([none.put(reached.rows, each) for each in (parents, positions)])
