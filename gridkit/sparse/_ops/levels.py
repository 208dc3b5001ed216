"""Operators that make the sites of a new level. Each is one call of the kernel find_sites."""

import functools
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch
from gridkit.sparse._ops.sites import (
    RANGE,
    Integers,
    axes_of,
    described_row,
    new_verdict,
    unknown_size,
)

# On the fake tensor that holds each point's row: the number of sites.
SITES_OF_ROWS = "_gridkit_sites"


class Rule(IntEnum):
    """As in csrc/sparse/sites.h."""

    FLOOR = 0
    WINDOW = 1
    GENERATE = 2


class Reach(NamedTuple):
    """How a row leads to new sites."""

    offsets: Integers
    stride: Integers
    shape: Integers | None
    rule: int

    @staticmethod
    def of_itself(coords: Tensor) -> "Reach":
        axes = axes_of(coords)
        return Reach((0,) * axes, (1,) * axes, None, Rule.FLOOR)


def count_offsets(offsets: Integers, stride: Integers) -> int:
    if not stride or min(stride) < 1 or not offsets or len(offsets) % len(stride):
        raise ValueError(
            "sparse: expected a stride above 0 for each axis, and offsets with as many axes, found "
            f"the stride {list(stride)} and offsets of {len(offsets)} numbers."
        )
    return len(offsets) // len(stride)


@functools.lru_cache
def _most_sites(offsets: tuple[int, ...], stride: tuple[int, ...], rule: int) -> int:
    """That one row can reach."""
    count, axes = count_offsets(offsets, stride), len(stride)
    if rule != Rule.WINDOW:
        return count
    # A site's offsets in the windows that hold it differ by multiples of the stride.
    remainders = [[n % step for n in offsets[axis::axes]] for axis, step in enumerate(stride)]
    return max(Counter(zip(*remainders, strict=True)).values())


def find_sites(
    coords: Tensor,
    reach: Reach,
    verdict: Tensor,
    capacity: int | None = None,
    *,
    parents: Tensor | None = None,
    rows: Tensor | None = None,
    firsts: Tensor | None = None,
) -> Tensor:
    """Without a wait. The sites come first, and the verdict ends with their number.

    With a `capacity` there are so many rows, and the spare ones are -1. Without, there is room for
    all that could be reached, and the spare rows hold anything.
    """
    each = _most_sites(tuple(reach.offsets), tuple(reach.stride), reach.rule)
    most = each * coords.shape[0]
    if most >= 2**31:
        raise ValueError(
            f"sparse: expected a layer to reach fewer than 2^31 sites, repeats included, found "
            f"{each:,} for each of {len(coords):,} rows.\nUse a smaller kernel or batch."
        )
    sites = memory.empty("sparse", [capacity or most, coords.shape[1]], coords)
    launch(
        "find_sites",
        coords=coords,
        offsets=reach.offsets,
        stride=reach.stride,
        shape=reach.shape,
        rule=reach.rule,
        each=each,
        clears=capacity is not None,
        sites=sites,
        parents=parents,
        rows=rows,
        firsts=firsts,
        verdict=verdict,
    )
    return sites


def trimmed(sites: Tensor, count: int) -> Tensor:
    return sites if count == sites.shape[0] else sites.narrow_copy(0, 0, count)


def _exact_sites(coords: Tensor, reach: Reach, **outputs: Tensor) -> Tensor:
    sites = find_sites(coords, reach, verdict := new_verdict(coords), None, **outputs)
    beyond, count = verdict.tolist()
    # Sites within a shape are in range, and rows that lead to themselves have been checked.
    if beyond >= 0 and reach.rule != Rule.FLOOR:
        raise ValueError(
            f"sparse: expected coordinates {RANGE}, but {described_row(coords, beyond)} leads to a "
            "site beyond.\nMove the cloud towards the origin."
        )
    return trimmed(sites, count)


def _distinct(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sites in order of first appearance, each row's site, and each site's first row."""
    rows = memory.empty("sparse", coords.shape[:1], coords, torch.int64)
    firsts = memory.empty("sparse", coords.shape[:1], coords, torch.int64)
    sites = _exact_sites(coords, Reach.of_itself(coords), rows=rows, firsts=firsts)
    return sites, rows, firsts.resize_(sites.shape[0])


def distinct_fake(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = unknown_size(coords)
    rows, firsts = (coords.new_empty(n, dtype=torch.int64) for n in (coords.shape[0], count))
    setattr(rows, SITES_OF_ROWS, count)
    return coords.new_empty(count, coords.shape[1]), rows, firsts


sparse_distinct = library.define(
    "sparse_distinct(Tensor coords) -> (Tensor, Tensor, Tensor)",
    _distinct,
    distinct_fake,
    waits=True,
    cached=True,
)

sparse_reach = library.define(
    "sparse_reach(Tensor coords, int[] offsets, int[] stride, SymInt[]? shape, int rule) -> Tensor",
    lambda coords, *reach: _exact_sites(coords, Reach(*reach)),
    lambda coords, *_: coords.new_empty(unknown_size(coords), coords.shape[1]),
    waits=True,
    cached=True,
)


def _parents(
    coords: Tensor, offsets: Integers, stride: Integers, shape: Integers | None, rule: int
) -> tuple[Tensor, Tensor]:
    """What `sparse_reach` gives, and for each row its site among those and its position in that.

    It is for a rule by which a row reaches one site at most. See "Parents" in docs/kernels.md.
    """
    parents = memory.empty("sparse", [coords.shape[0], 2], coords)
    return _exact_sites(coords, Reach(offsets, stride, shape, rule), parents=parents), parents


sparse_parents = library.define(
    "sparse_parents(Tensor coords, int[] offsets, int[] stride, SymInt[]? shape, int rule) "
    "-> (Tensor, Tensor)",
    _parents,
    lambda coords, *_: (
        coords.new_empty(unknown_size(coords), coords.shape[1]),
        coords.new_empty(coords.shape[0], 2),
    ),
    waits=True,
    cached=True,
)
