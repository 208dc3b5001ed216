"""Calls of each kernel that reduces rows into rows: one with known values, then seeded ones."""

from collections.abc import Iterator

import numpy as np

from gridkit.build.check.calls import Bench, Call, In, Out, known

_ROWS = 150
_THREE = [[1], [2], [4]]
_WIDTHS = 7, 16, 19  # The CPU has a loop of its own for few, and a GPU for whole chunks.


def _longs(values: object) -> In:
    return In(np.asarray(values), "int64")


def _targets(bench: Bench, entries: int) -> In:
    """For 40 segments. Some are out of range, and most are 7, which then has whole pieces."""
    others = bench.random.integers(-2, 42, entries)
    return _longs(np.where(bench.random.random(entries) < 0.7, 7, others))


def gather_rows(bench: Bench) -> Iterator[Call]:
    three = Call(values=In(_THREE, bench.dtype), sources=_longs([2, -1, 0, 1]), weights=None)
    yield Call(three, each=2, divisors=None, out=known([[4], [3]], bench.wide))
    yield Call(
        three,
        each=1,
        divisors=_longs([1, 4, 2]),
        out=known([[2.0], [0.0], [1.0], [0.5]], bench.dtype),
    )
    for channels in _WIDTHS:
        yield Call(
            values=bench.noise(_ROWS, channels),
            sources=_longs(bench.random.integers(-9, _ROWS, 500)),
            each=5,
            weights=In(bench.random.random(500), bench.wide),
            divisors=None,
            out=Out((100, channels), bench.dtype),
        )


def sum_rows(bench: Bench) -> Iterator[Call]:
    plain = Call(sources=None, each=1, weights=None)
    three = Call(plain, values=In(_THREE, bench.dtype))
    yield Call(three, targets=None, sizes=None, out=known([[7]], bench.dtype))
    means = Call(sizes=known([2, 1, 1], "int64"), out=known([[2.5], [0.0], [2.0]], bench.wide))
    yield Call(three, targets=_longs([0, 2, 0])) | means
    for channels in _WIDTHS:
        yield Call(
            values=bench.noise(_ROWS, channels),
            sources=_longs(bench.random.integers(-9, _ROWS, 1200)) if channels == 7 else None,
            each=8,
            targets=_targets(bench, 1200),
            weights=In(bench.random.random(1200), bench.wide),
            sizes=Out((40,), "int64"),
            out=Out((40, channels), bench.dtype),
        )


def max_rows(bench: Bench) -> Iterator[Call]:
    yield Call(
        values=In(_THREE, bench.dtype),
        targets=_longs([0, 2, 0]),
        out=known([[4], [0], [2]], bench.dtype),
        winners=known([[2], [-1], [1]], "int32"),
    )
    for channels in _WIDTHS[:2]:
        yield Call(
            values=bench.noise(1200, channels),
            targets=_targets(bench, 1200),
            out=Out((40, channels), bench.dtype),
            winners=Out((40, channels), "int32"),
        )


def group_rows(bench: Bench) -> Iterator[Call]:
    yield Call(
        targets=_longs([2, -1, 0, 3, 0]),
        entries=known([2, 4, 0, 1, 3], "int32"),
        starts=known([0, 2, 2, 3, 5], "int64"),
    )
    yield Call(
        targets=_targets(bench, 3000), entries=Out((3000,), "int32"), starts=Out((42,), "int64")
    )


def corner_weights(bench: Bench) -> Iterator[Call]:
    yield Call(
        positions=In([[0.25, 1.5]], bench.wide),
        table=In([[5], [-1], [6], [-1]], "int32"),
        normalizes=True,
        rows=known([[5, -1, 6, -1]], "int64"),
        weights=known([[0.75, 0, 0.25, 0]], bench.wide),
    )
    yield Call(
        positions=In(bench.noise(300, 3).values, bench.wide),
        table=In(bench.random.integers(-1, 2, (8, 300)), "int32"),
        normalizes=False,
        rows=Out((300, 8), "int64"),
        weights=Out((300, 8), bench.wide),
    )
