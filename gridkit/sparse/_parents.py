"""Windows that need no search. See "Parents" in docs/kernels.md."""

import math
from typing import NamedTuple

from torch import Tensor

from gridkit.sparse._ops.levels import Rule

Integers = tuple[int, ...]

# Plain integers, which torch.compile can use as keys.
_FLOOR, _WINDOW = int(Rule.FLOOR), int(Rule.WINDOW)


class Parents(NamedTuple):
    """What is known of a fine level from making a coarse one."""

    coarse: Tensor  # The coordinates that were made.
    rows: Tensor  # For each fine row, its coarse row and its position in that one's window.


class ParentMaps(NamedTuple):
    """What one window's maps are made from."""

    parents: Tensor
    offset_of: Integers  # The offset at each position.


def _remainders(offsets: Integers, step: Integers) -> list[int]:
    """Each offset's remainders by the stride, as one number in which the last axis is fastest."""
    numbers = []
    for first in range(0, len(offsets), len(step)):
        number = 0
        for axis, side in enumerate(step):
            number = number * side + offsets[first + axis] % side
        numbers.append(number)
    return numbers


def _tiles(offsets: Integers, step: Integers) -> bool:
    """Whether every cell lies in exactly one window."""
    count = len(offsets) // len(step)
    return count == math.prod(step) and len(set(_remainders(offsets, step))) == count


def gives_parents(rule: int, offsets: Integers, step: Integers) -> bool:
    """Whether new sites that are reached in this way may serve a window that is its stride."""
    return rule == _FLOOR or (rule == _WINDOW and _tiles(offsets, step))


def maps_from(
    known: dict[tuple[int, Integers, Integers], Parents],
    coarse: Tensor,
    offsets: Integers,
    step: Integers,
) -> ParentMaps | None:
    """For a window into these coarse coordinates, if a fine level's parents give its map."""
    count = len(offsets) // len(step)
    parents = known.get((_WINDOW, offsets, step))
    if parents is not None and parents.coarse is coarse:
        return ParentMaps(parents.rows, tuple(range(count)))
    parents = known.get((_FLOOR, (0,) * len(step), step))
    if parents is None or parents.coarse is not coarse or not _tiles(offsets, step):
        return None
    # A window that starts elsewhere, as a centred one does, holds sites of other parents.
    for axis, side in enumerate(step):
        if min(offsets[axis :: len(step)]) < 0 or max(offsets[axis :: len(step)]) >= side:
            return None
    offset_of = [0] * count
    for offset, position in enumerate(_remainders(offsets, step)):
        offset_of[position] = offset
    return ParentMaps(parents.rows, tuple(offset_of))
