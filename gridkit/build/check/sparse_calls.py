"""Calls of each sparse kernel: one with known values, then seeded ones that reach every path."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gridkit.build.check.calls import Bench, Call, In, Out, decode, encode, known

_ROWS = 150


def _ints(values: ArrayLike) -> In:
    return In(values, "int32")


def _box(side: int) -> list[int]:
    steps = range(-(side // 2), side // 2 + 1)
    return [step for offset in itertools.product(steps, repeat=3) for step in offset]


_CUBE = _box(3)

# Three sites on a line, of which the first two are neighbours, and their map for offsets -1, 0, 1.
_LINE = _ints([[0, 0], [0, 1], [0, 3]])
_LINE_TABLE = _ints([[-1, 0, -1], [0, 1, 2], [1, -1, -1]])
_LINE_ORDER = _ints([0, 1, 2])
_LINE_MARKS = [[2, 1], [7, 3], [1, 1]]
_LINE_PAIRS = [
    [[len(pairs), 0], [0, 0], *pairs, *[[-1, -1]] * (64 - len(pairs))]
    for pairs in ([[0, 1]], [[0, 0], [1, 1], [2, 2]], [[1, 0]])
]
_LINE_FEATURES = [[1], [2], [4]]

# Offsets, channels in and out of one group, groups, and columns. They reach each tile width, rows
# that need padding or share a step, more offsets than a block looks up at once, the depthwise
# kernels, and the CPU's skipping of zeros. The last has more pairs than one leg.
_CONVOLUTIONS = (
    (3, 72, 24, 1, 140),
    (3, 16, 56, 2, 70),
    (2, 8, 120, 1, 40),
    (2, 40, 88, 1, 30),
    (3, 5, 37, 1, 131),
    (35, 3, 2, 2, 20),
    (4, 1, 1, 41, 90),
    (2, 32, 64, 1, 260),
    (1, 8, 8, 1, 5200),
)
# For the 16-bit kernels of 9.0: each of their widths, and each number of products in a step.
_WIDE_CONVOLUTIONS = (
    (5, 96, 64, 1, 140),
    (2, 112, 88, 1, 90),
    (2, 64, 128, 1, 70),
    (2, 72, 200, 1, 70),
    (2, 40, 40, 2, 20),
)


def _coords(bench: Bench, width: int, distinct: bool) -> NDArray[Any]:
    coords = bench.random.integers(-3, 3, (400, width)) + 10**8
    coords[:, 0] = bench.random.integers(0, 2, 400)
    return bench.random.permutation(np.unique(coords, axis=0)) if distinct else coords


def _map(bench: Bench, offsets: int, columns: int, rows: int = _ROWS) -> tuple[In, In]:
    """With whole stretches that lack an offset, which the kernels skip."""
    table = bench.random.integers(0, rows, (offsets, columns))
    stretches = bench.random.random((offsets, columns // 16 + 1)).repeat(16, 1)[:, :columns]
    present = (bench.random.random(table.shape) < 0.6) & (stretches < 0.7)
    present[:, 0] = True
    return _ints(np.where(present, table, -1)), _ints(bench.random.permutation(columns))


def _convolutions(bench: Bench) -> Iterator[tuple[tuple[int, ...], bool, bool]]:
    """Each shape, with whether it may use TF32 and wgmma."""
    for tf32 in (False, True) if bench.dtype == "float32" else (False,):
        yield from ((shape, tf32, False) for shape in _CONVOLUTIONS)
    if bench.dtype != bench.wide:
        yield from ((shape, False, True) for shape in _WIDE_CONVOLUTIONS)


def _operand(bench: Bench, tf32: bool, *shape: int) -> In:
    """For TF32, values that it holds exactly, so that the usual tolerance applies."""
    values = bench.noise(*shape).values
    return In(decode(encode(values, "bfloat16"), "bfloat16") if tf32 else values, bench.dtype)


def _tile(channels: int) -> int:
    return next(width for width in (16, 32, 48, 64, 96, 128, 256) if channels <= width)


def _forms(offsets: int, columns: int) -> Iterator[Call]:
    """A map's outputs, in the order of the rows and sorted."""
    for sorts in (False, True):
        yield Call(
            sorts=sorts, table=Out((offsets, columns), "int32"), order=Out((columns,), "int32")
        )


def _plain(table: ArrayLike) -> Call:
    return Call(sorts=False, table=known(table, "int32"), order=None)


def neighbor_map(bench: Bench) -> Iterator[Call]:
    line = Call(fine=_LINE, coarse=_LINE, offsets=[-1, 0, 1], stride=[1], mirror=None)
    yield line | _plain(_LINE_TABLE.values)
    # The columns' sets of offsets are at 4, 2 and 3 in Gray order.
    table, order = [[-1, -1, 0], [0, 2, 1], [1, -1, -1]], [0, 2, 1]
    yield Call(line, sorts=True, table=known(table, "int32"), order=known(order, "int32"))
    fine = _coords(bench, 4, True)
    same = Call(fine=_ints(fine), coarse=_ints(fine), stride=[1, 1, 1])
    mirrored = Call(same, offsets=_CUBE, mirror=list(range(26, -1, -1)))
    strided = Call(same, coarse=_ints(fine // [1, 2, 1, 3]), stride=[2, 1, 3], mirror=None)
    for form in _forms(27, len(fine)):
        yield mirrored | form
    # More offsets than a key has bits, and than one launch takes as its arguments.
    few = Call(strided, coarse=_ints(fine[:40] // [1, 2, 1, 3]), offsets=_box(7))
    for form in _forms(343, 40):
        yield few | form


def parent_map(bench: Bench) -> Iterator[Call]:
    line = Call(parents=_ints([[0, 0], [0, 1], [1, 1]]), offset_of=[0, 1], coarse_rows=2)
    yield Call(line, upwards=False) | _plain([[0, -1], [1, 2]])
    yield Call(line, upwards=True) | _plain([[0, -1, -1], [-1, 0, 1]])
    # Some rows have no parent.
    parents = np.stack(np.divmod(bench.random.permutation(800)[:500] - 80, 8), 1)
    offset_of = bench.random.permutation(8).tolist()
    some = Call(parents=_ints(parents), offset_of=offset_of, coarse_rows=90)
    for upwards, columns in ((False, 90), (True, 500)):
        for form in _forms(8, columns):
            yield Call(some, upwards=upwards) | form


def inverse_map(bench: Bench) -> Iterator[Call]:
    two = Call(given_table=_ints([[2, -1], [0, 1]]), given_order=_ints([1, 0]))
    yield two | _plain([[-1, -1, 1], [1, 0, -1]])
    # So many columns that a GPU sorts them in several passes.
    table = np.maximum([bench.random.permutation(7000)[:3000] - 1000 for _ in range(9)], -1)
    given = Call(given_table=_ints(table), given_order=_ints(bench.random.permutation(3000)))
    for form in _forms(9, 6000):
        yield given | form


def mark_present(bench: Bench) -> Iterator[Call]:
    yield Call(table=_LINE_TABLE, marks=known(_LINE_MARKS, "int32"))
    yield Call(table=_map(bench, 5, 300)[0], marks=Out((50, 2), "int32"))


def pack_entries(bench: Bench) -> Iterator[Call]:
    packed = known([[2, 6, 7, 7], [1, 10, 0, 0], [1, 2, 1, 0]], "int32")
    yield Call(table=_LINE_TABLE, marks=_ints(_LINE_MARKS), ends=_ints([1, 4, 5]), packed=packed)
    table = _map(bench, 5, 300)[0]
    (marks,) = bench.on_cpu("mark_present", Call(table=table, marks=Out((50, 2), "int32")))
    ends = marks[:, 1].cumsum()
    yield Call(
        table=table,
        marks=_ints(marks),
        ends=_ints(ends),
        packed=Out((5, (marks.size + ends[-1] + 4) // 5), "int32"),
    )


def _features(bench: Bench, tf32: bool, channels: int) -> In:
    """Half of them are zero, as after a ReLU."""
    values = np.asarray(_operand(bench, tf32, _ROWS, channels).values)
    return In(values * (bench.random.random(values.shape) < 0.5), bench.dtype)


_NO_TAIL = Call(mean=None, variance=None, gain=None, shift=None, eps=0.0, residual=None, relu=False)


def _whole(bench: Bench, dtype: str, *shape: int) -> In:
    return In(bench.random.integers(-2, 3, shape), dtype)


def _with_tail(bench: Bench, call: Call, columns: int, channels: int) -> Call:
    """In small integers. Otherwise the devices could round the convolution's result apart."""
    whole = {
        name: _whole(bench, bench.dtype, *np.shape(given.values))
        for name, given in call.items()
        if isinstance(given, In) and given.dtype == bench.dtype
    }
    return call | Call(
        whole,
        mean=_whole(bench, bench.wide, channels),
        variance=In(bench.random.choice([0, 3], channels), bench.wide),
        gain=_whole(bench, bench.dtype, channels),
        shift=_whole(bench, bench.dtype, channels),
        eps=1.0,
        residual=_whole(bench, bench.dtype, columns, channels),
        relu=True,
    )


def conv_forward(bench: Bench) -> Iterator[Call]:
    line = Call(
        features=In(_LINE_FEATURES, bench.dtype),
        weight=In([[[1, 0]], [[1, 0]], [[1, 1]]], bench.dtype),
        strides=[2, 2, 1],
        bias=In([0, 8], bench.dtype),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        **_NO_TAIL,
        plan=[32, 1, 0, False, False],
        out=known([[3, 10], [3, 8], [4, 8]], bench.dtype),
    )
    yield line
    tail = Call(
        mean=In([1, 9], bench.wide),
        variance=In([3, 0], bench.wide),
        gain=In([4, 1], bench.dtype),
        shift=In([0, 2], bench.dtype),
        eps=1.0,
        residual=In([[1, 1], [-9, 1], [0, 0]], bench.dtype),
        relu=True,
    )
    yield line | tail | Call(out=known([[5, 4], [0, 2], [6, 1]], bench.dtype))
    for (offsets, group_in, group_out, groups, columns), tf32, wgmma in _convolutions(bench):
        if offsets == 1:
            continue
        channels = group_out * groups
        table, order = _map(bench, offsets, columns)
        call = Call(
            features=_features(bench, tf32, group_in * groups),
            weight=_operand(bench, tf32, offsets, group_in, channels),
            strides=[group_in * channels, channels, 1],
            bias=bench.noise(channels) if offsets != 3 else None,
            table=table,
            order=order,
            **_NO_TAIL,
            plan=[_tile(group_out), 1, 0, tf32, wgmma],
            out=Out((columns, channels), bench.dtype),
        )
        yield call
        if offsets < 4 and columns < 200 and not tf32 and group_in > 1:
            yield _with_tail(bench, call, columns, channels)
        # Again with the first tile shared among blocks, and as an input gradient reads the weight.
        call = call | Call(plan=[_tile(group_out), 2, min(columns, 128), tf32, wgmma])
        if groups == 1:
            call |= Call(strides=[-group_in * channels, 1, group_in])
        yield call


def _listing(table: In, order: In) -> Call:
    offsets, columns = np.shape(table.values)
    return Call(
        table=table, order=order, pairs=Out((offsets, 2 + -(-columns // 64) * 64, 2), "int32")
    )


def list_pairs(bench: Bench) -> Iterator[Call]:
    yield Call(table=_LINE_TABLE, order=_LINE_ORDER, pairs=known(_LINE_PAIRS, "int32"))
    yield _listing(*_map(bench, 5, 300))


def conv_weight_gradient(bench: Bench) -> Iterator[Call]:
    yield Call(
        features=In(_LINE_FEATURES, bench.dtype),
        grad_out=In([[1, 0], [1, 1], [1, 0]], bench.dtype),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        pairs=_ints(_LINE_PAIRS),
        plan=[32, 0, False, False],
        out=known([[[1, 1]], [[7, 2]], [[2, 0]]], bench.dtype),
    )
    for (offsets, group_in, group_out, groups, columns), tf32, wgmma in _convolutions(bench):
        offsets, channels = min(offsets, 3), group_out * groups
        table, order = _map(bench, offsets, columns)
        if wgmma:  # More steps than stages.
            table, order = _map(bench, offsets := 2, columns := 9 * columns)
        (pairs,) = bench.on_cpu("list_pairs", _listing(table, order))
        side = next(side for side in (32, 64, 128) if min(group_out, 128) <= side)
        shares = 3 if offsets > 1 and 60 < columns < 800 else 0
        call = Call(
            features=_features(bench, tf32, group_in * groups),
            grad_out=_operand(bench, tf32, columns, channels),
            table=table,
            order=order,
            pairs=_ints(pairs),
            plan=[side, shares, tf32, wgmma],
            out=Out((offsets, group_in, channels), bench.dtype),
        )
        yield call
        if bench.dtype != bench.wide and columns < 100:  # As for a float32 weight under autocast.
            yield call | Call(out=Out((offsets, group_in, channels), bench.wide))


def pool_sum(bench: Bench) -> Iterator[Call]:
    yield Call(
        features=In(_LINE_FEATURES, bench.dtype),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        out=known([[3], [3], [4]], bench.dtype),
    )
    values = bench.noise(_ROWS, 261)
    table, order = _map(bench, 5, 40)
    yield Call(features=values, table=table, order=order, out=Out((40, 261), bench.dtype))
    table, order = _map(
        bench, 70, 90
    )  # In whole chunks, and more offsets than a GPU takes at once.
    yield Call(
        features=bench.noise(_ROWS, 24), table=table, order=order, out=Out((90, 24), bench.dtype)
    )


def pool_max(bench: Bench) -> Iterator[Call]:
    yield Call(
        features=In(np.negative(_LINE_FEATURES), bench.dtype),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        out=known([[-1], [-1], [-4]], bench.dtype),
        winners=known([[0], [0], [2]], "int32"),
    )
    values = bench.noise(_ROWS, 19)
    table, order = _map(bench, 5, 200)
    yield Call(
        features=values,
        table=table,
        order=order,
        out=Out((200, 19), bench.dtype),
        winners=Out((200, 19), "int32"),
    )


def pool_max_backward(bench: Bench) -> Iterator[Call]:
    gradient = known([[0], [3], [4]], bench.dtype)
    yield Call(
        grad_out=In(_LINE_FEATURES, bench.dtype),
        winners=_ints([[1], [1], [2]]),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        grad_features=gradient,
    )
    winners = _ints(bench.random.integers(0, 9, (_ROWS, 19)))
    values = bench.noise(_ROWS, 19)
    table, order = _map(bench, 30, 9)
    yield Call(
        grad_out=values,
        winners=winners,
        table=table,
        order=order,
        grad_features=Out((9, 19), bench.dtype),
    )
