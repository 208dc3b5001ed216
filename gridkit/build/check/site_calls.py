"""Calls of the kernels that check and make sites, in the manner of `sparse_calls`."""

import itertools
from collections.abc import Iterator

import numpy as np

from gridkit.build.check.calls import Bench, Call, In, Out, known
from gridkit.build.check.sparse_calls import _CUBE, _LINE, _coords, _ints

_NONE_REJECTED = known([-1, -1], "int64")
_VERDICT = Out((2,), "int64")


def quantize(bench: Bench) -> Iterator[Call]:
    cells = known([[0, -1], [0, 0], [0, 2]], "int32")
    yield Call(
        points=In([[-0.5], [0.5], [2.0]], bench.dtype),
        sizes=[1.0],
        batch=None,
        last_item=0,
        limit=2,
        coords=cells,
        verdict=_NONE_REJECTED,
    )
    points = bench.random.integers(-600, 600, (700, 3)) / 10
    points[:350] = np.nextafter(points[:350].astype(np.float32), np.float32(0))
    points[[600, 650], 1] = np.inf
    yield Call(
        points=In(points, bench.dtype),
        sizes=[0.1, 0.3, 2.0],
        batch=In(np.arange(700) % 3, "int64"),
        last_item=2,
        limit=590,
        coords=Out((700, 4), "int32"),
        verdict=_VERDICT,
    )


_REPEATED = _ints([[0, 5], [1, 5], [0, 5], [-1, 5]])


def check_sites(bench: Bench) -> Iterator[Call]:
    bounds = Call(low=[0, -1], high=[1, 5])
    copy = known(_LINE.values, "int32")
    yield Call(bounds, coords=_LINE, distinct=True, copy=copy, verdict=_NONE_REJECTED)
    copy = known(_REPEATED.values, "int32")
    yield Call(bounds, coords=_REPEATED, distinct=True, copy=copy, verdict=known([3, 2], "int64"))
    wide = In([[0, 0]] * 300 + [[0, 2**32]] * 300, "int64")
    yield Call(bounds, coords=wide, distinct=False, copy=None, verdict=known([300, -1], "int64"))
    for width in (2, 3, 4, 5):
        yield Call(
            coords=In(_coords(bench, width, False), "int64"),
            low=[0] * width,
            high=[10**8 + 1] * width,
            distinct=True,
            copy=Out((400, width), "int32"),
            verdict=_VERDICT,
        )


def find_sites(bench: Bench) -> Iterator[Call]:
    plain = Call(shape=None, clears=True, parents=None, rows=None, firsts=None)
    yield Call(
        plain,
        coords=_REPEATED,
        offsets=[0],
        stride=[2],
        rule=0,
        each=1,
        sites=known([[0, 2], [1, 2], [-1, -1]], "int32"),
        parents=known([[0, 1], [1, 1], [0, 1], [-1, -1]], "int32"),
        rows=known([0, 1, 0, -1], "int64"),
        firsts=known([0, 1, -1], "int64"),
        verdict=known([-1, 2], "int64"),
    )
    # Windows of the offsets -1, 0, 1 at stride 2: an odd site lies in two, and an even one in one.
    # There is no room for the third site.
    yield Call(
        plain,
        coords=_LINE,
        offsets=[-1, 0, 1],
        stride=[2],
        rule=1,
        each=2,
        clears=False,
        sites=known([[0, 1], [0, 2]], "int32"),
        verdict=known([-1, 3], "int64"),
    )
    cloud = Call(plain, coords=_ints(_coords(bench, 4, False)), verdict=_VERDICT)
    for (rule, each), shape in itertools.product(((1, 6), (2, 27)), (None, [10**8] * 3)):
        window = Call(offsets=_CUBE, stride=[2, 1, 11], shape=shape, rule=rule, each=each)
        yield Call(cloud, **window, sites=Out((3000, 4), "int32"))
    yield Call(
        cloud,
        offsets=[0, 0, 0],
        stride=[1, 1, 1],
        rule=0,
        each=1,
        sites=Out((400, 4), "int32"),
        rows=Out((400,), "int64"),
        firsts=Out((400,), "int64"),
    )
