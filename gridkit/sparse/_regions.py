"""The offsets of a kernel, as Python integers in the order of its weight's rows."""

import itertools
from collections.abc import Sequence
from typing import Any

from gridkit.native import arguments

Offset = tuple[int, ...]
Region = str | Sequence[str]

LIMIT = 2**20  # Of a size, a stride, a dilation or an offset.
_MOST_OFFSETS = 2**16


def _along(axis: int, step: int, start: Offset) -> Offset:
    return (*start[:axis], step, *start[axis + 1 :])


def _cube(sizes: Offset) -> list[Offset]:
    """The last axis is the fastest, as in a dense weight."""
    steps = []
    for size in sizes:
        first = -(size // 2) if size % 2 else 0  # Only an odd size is centred.
        steps.append(range(first, first + size))
    return list(itertools.product(*steps))


def _cross(where: str, sizes: Offset) -> list[Offset]:
    if any(size % 2 == 0 for size in sizes):
        raise ValueError(f"{where}: expected odd sizes for a cross, found {sizes}.")
    origin = (0,) * len(sizes)
    offsets = [origin]
    for axis, size in enumerate(sizes):
        radius = size // 2
        for step in [*range(1, radius + 1), *range(-radius, 0)]:
            offsets.append(_along(axis, step, origin))
    return offsets


def _hybrid(sizes: Offset, kinds: Sequence[str]) -> list[Offset]:
    """The box over the cube axes and a line along each cross axis, in MinkowskiEngine's order."""
    origin = (0,) * len(sizes)
    offsets = [origin]
    cube_axes = [axis for axis, kind in enumerate(kinds) if kind == "cube"]
    cross_axes = [axis for axis, kind in enumerate(kinds) if kind == "cross"]
    for axis in cube_axes:
        # Every offset so far is repeated along this axis.
        for start in list(offsets):
            offsets += _line_through(start, axis, sizes[axis])
    for axis in cross_axes:
        offsets += _line_through(origin, axis, sizes[axis])
    return offsets


def _line_through(start: Offset, axis: int, size: int) -> list[Offset]:
    """The other offsets of a line of `size` with `start` in its middle."""
    first = -((size - 1) // 2)
    return [_along(axis, step, start) for step in range(first, first + size) if step != 0]


def of_region(where: str, region: Region, sizes: Offset) -> list[Offset]:
    name = region.lower() if isinstance(region, str) else None
    if name == "cross":
        return _cross(where, sizes)
    kinds = list(region) if isinstance(region, (list, tuple)) else []
    if name == "cube":
        kinds = ["cube"] * len(sizes)
    elif name == "hybrid":
        kinds = ["cube" if axis < 3 else "cross" for axis in range(len(sizes))]
    if len(kinds) != len(sizes) or any(kind not in ("cube", "cross") for kind in kinds):
        raise ValueError(
            f'{where}: expected the region "cube", "cross" or "hybrid", or "cube" or "cross" for '
            f"each of {len(sizes)} axes, found {region!r}."
        )
    volume = 1
    for size, kind in zip(sizes, kinds, strict=True):
        volume *= size if kind == "cube" else 1
    if volume > _MOST_OFFSETS:
        raise ValueError(f"{where}: expected at most {_MOST_OFFSETS:,} offsets, found {volume:,}.")
    return _cube(sizes) if name == "cube" else _hybrid(sizes, kinds)


def of_list(where: str, given: Any, axes: int) -> list[Offset]:
    rows = given.tolist() if hasattr(given, "tolist") else given
    is_table = isinstance(rows, (list, tuple)) and all(isinstance(r, (list, tuple)) for r in rows)
    if not is_table or not rows or any(len(row) != axes for row in rows):
        raise ValueError(f"{where}: expected offsets of shape [K, {axes}], found {given!r}.")
    offsets = [arguments.integers(where, "an offset", row, axes, -LIMIT, LIMIT) for row in rows]
    seen: dict[Offset, int] = {}
    for row, offset in enumerate(offsets):
        if seen.setdefault(offset, row) != row:
            raise ValueError(
                f"{where}: row {row} of the offsets, {offset}, repeats row {seen[offset]}."
            )
    return offsets


def mirror_of(offsets: Sequence[Offset]) -> tuple[int, ...]:
    """The row of each offset's opposite, or nothing if one has none."""
    rows = {offset: row for row, offset in enumerate(offsets)}
    opposites = [tuple(-step for step in offset) for offset in offsets]
    if any(opposite not in rows for opposite in opposites):
        return ()
    return tuple(rows[opposite] for opposite in opposites)
