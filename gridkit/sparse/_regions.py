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
    steps = (range(-(size // 2), size // 2 + 1) if size % 2 else range(size) for size in sizes)
    return list(itertools.product(*steps))


def _cross(where: str, sizes: Offset) -> list[Offset]:
    if any(size % 2 == 0 for size in sizes):
        raise ValueError(f"{where}: expected odd sizes for a cross, found {sizes}.")
    origin = (0,) * len(sizes)
    arms = ([*range(1, size // 2 + 1), *range(-(size // 2), 0)] for size in sizes)
    return [origin, *(_along(axis, step, origin) for axis, arm in enumerate(arms) for step in arm)]


def _hybrid(sizes: Offset, kinds: Sequence[str]) -> list[Offset]:
    """The box over the cube axes and a line along each cross axis, in MinkowskiEngine's order."""
    offsets = [(0,) * len(sizes)]
    for wanted in ("cube", "cross"):
        for axis, size in enumerate(sizes):
            if kinds[axis] == wanted:
                steps = [i - (size - 1) // 2 for i in range(size) if i != (size - 1) // 2]
                starts = offsets if wanted == "cube" else offsets[:1]
                offsets = offsets + [
                    _along(axis, step, start) for start in starts for step in steps
                ]
    return offsets


def of_region(where: str, region: Region, sizes: Offset) -> list[Offset]:
    name = region.lower() if isinstance(region, str) else None
    if name == "cross":
        return _cross(where, sizes)
    kinds = list(region) if isinstance(region, (list, tuple)) else []
    if name in ("cube", "hybrid"):
        kinds = ["cube" if axis < 3 or name == "cube" else "cross" for axis in range(len(sizes))]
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
    return tuple(rows[o] for o in opposites) if all(o in rows for o in opposites) else ()
