"""Calls of the kernels that check and make sites, in the manner of `sparse_calls`."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from gridkit.selftest.calls import Bench, Call, In, Out, known
from gridkit.selftest.sparse_calls import _CUBE, _LINE, _SLOTS, _coords, _ints

_NONE_REJECTED = known([-1], "int64")


def quantize(bench: Bench) -> Iterator[Call]:
    cells = known([[0, -1], [0, 0], [0, 2]], "int32")
    yield Call(
        points=In([[-0.5], [0.5], [2.0]], bench.dtype),
        sizes=In([1], bench.wide),
        batch=None,
        coords=cells,
        rejected=_NONE_REJECTED,
    )
    points = bench.random.integers(-600, 600, (700, 3)) / 10
    points[:350] = np.nextafter(points[:350].astype(np.float32), np.float32(0))
    points[[600, 650], 1] = np.inf
    yield Call(
        points=In(points, bench.dtype),
        sizes=In([0.1, 0.3, 2.0], bench.wide),
        batch=In(np.arange(700) % 3, "int64"),
        coords=Out((700, 4), "int32"),
        rejected=Out((1,), "int64"),
    )


def _reach(coords: ArrayLike, rule: int, shape: In | None) -> Call:
    return Call(
        coords=_ints(coords), offsets=_CUBE, stride=_ints([2, 1, 11]), shape=shape, rule=rule
    )


# Windows of the offsets -1, 0, 1 at stride 2: an odd site lies in two, and an even one in one.
_LINE_WINDOWS = Call(
    coords=_LINE, offsets=_ints([[-1], [0], [1]]), stride=_ints([2]), shape=None, rule=1
)
_LINE_REACHED = [[6, 2], [1, 1], [6, 2]]


def mark_reached(bench: Bench) -> Iterator[Call]:
    yield Call(_LINE_WINDOWS, marks=known(_LINE_REACHED, "int32"))
    for shape in (None, _ints([10**8] * 3)):
        yield Call(_reach(_coords(bench, 4, False), 1, shape), marks=Out((27 * 13, 2), "int32"))


def reach_sites(bench: Bench) -> Iterator[Call]:
    yield Call(
        coords=_ints([[0, -1], [1, 3]]),
        offsets=_ints([[0]]),
        stride=_ints([2]),
        shape=None,
        rule=0,
        marks=None,
        ends=None,
        sites=known([[0, -1], [1, 1]], "int32"),
        places=known([[0, 1], [1, 1]], "int32"),
        rejected=_NONE_REJECTED,
    )
    yield Call(
        _LINE_WINDOWS,
        marks=_ints(_LINE_REACHED),
        ends=_ints([2, 3, 5]),
        sites=known([[0, 1], [0, 2], [0, 0], [0, 0], [0, 1], [-1, -1]], "int32"),
        places=None,
        rejected=_NONE_REJECTED,
    )
    coords = _coords(bench, 4, False)
    outputs = Call(sites=Out((27 * 400, 4), "int32"), places=None, rejected=Out((1,), "int64"))
    for rule, shape in itertools.product((1, 2), (None, _ints([10**8] * 3))):
        yield Call(_reach(coords, rule, shape), marks=None, ends=None, **outputs)
    reach = _reach(coords, 1, None)
    (marks,) = bench.on_cpu("mark_reached", Call(reach, marks=Out((27 * 13, 2), "int32")))
    yield Call(reach, marks=_ints(marks), ends=_ints(marks[:, 1].cumsum()), **outputs)
    yield Call(
        _reach(coords, 0, _ints([10**8] * 3)),
        offsets=_ints([[0, 0, 0]]),
        marks=None,
        ends=None,
        sites=Out((400, 4), "int32"),
        places=Out((400, 2), "int32"),
        rejected=None,
    )


def first_outside(bench: Bench) -> Iterator[Call]:
    low, high = _ints([0, -1]), _ints([0, 3])
    yield Call(coords=_LINE, low=low, high=high, rejected=_NONE_REJECTED)
    yield Call(
        coords=_ints([[0, -1], [0, 4], [1, 0]]), low=low, high=high, rejected=known([1], "int64")
    )
    yield Call(
        coords=In([[0, 0]] * 300 + [[0, 2**32]] * 300, "int64"),
        low=low,
        high=high,
        rejected=known([300], "int64"),
    )


_REPEATED = _ints([[0, 5], [1, 5], [0, 5], [-1, 5]])


def _first_rows(coords: In) -> Call:
    each = Out((400,), "int32")
    return Call(coords=coords, slots=_SLOTS, first=each, is_first=each)


def first_rows(bench: Bench) -> Iterator[Call]:
    first, is_first = known([0, 1, 0, -1], "int32"), known([1, 1, 0, 0], "int32")
    yield Call(coords=_REPEATED, slots=_SLOTS, first=first, is_first=is_first)
    for width in (2, 3, 4, 5):
        yield _first_rows(_ints(_coords(bench, width, False)))


def number_sites(bench: Bench) -> Iterator[Call]:
    yield Call(
        coords=_REPEATED,
        first=_ints([0, 1, 0, -1]),
        ends=_ints([1, 2, 2, 2]),
        places=_ints([[2, 7], [-1, -1], [1, 0], [0, 3], [1, 4]]),
        sites=known([[0, 5], [1, 5]], "int32"),
        firsts=known([0, 1], "int64"),
        rows=known([0, 1, 0, -1], "int64"),
        parents=known([[0, 7], [-1, -1], [1, 0], [0, 3], [1, 4]], "int32"),
    )
    coords = _ints(_coords(bench, 4, False))
    first, is_first = bench.on_cpu("first_rows", _first_rows(coords))
    yield Call(
        coords=coords,
        first=_ints(first),
        ends=_ints(is_first.cumsum()),
        places=None,
        sites=Out((is_first.sum(), 4), "int32"),
        firsts=None,
        rows=Out((400,), "int64"),
        parents=None,
    )
