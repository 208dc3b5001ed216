"""Calls of each sparse kernel: one with known values, then seeded ones that reach every path."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gridkit.selftest.calls import Bench, Call, In, Out, Scratch, decode, encode, known

_ROWS = 150


def _ints(values: ArrayLike) -> In:
    return In(values, "int32")


_CUBE = _ints(list(itertools.product((-1, 0, 1), repeat=3)))
_SLOTS = Scratch((1024,), "int64")

# Three sites on a line, of which the first two are neighbours, and their map for offsets -1, 0, 1.
_LINE = _ints([[0, 0], [0, 1], [0, 3]])
_LINE_TABLE = _ints([[-1, 0, -1], [0, 1, 2], [1, -1, -1]])
_LINE_ORDER = _ints([0, 1, 2])
_LINE_MARKS = [[2, 1], [7, 3], [1, 1]]
_LINE_FEATURES = [[1], [2], [4]]

# Offsets, channels in and out of one group, groups, and columns. They reach each tile width, rows
# that need padding, more offsets than a block looks up at once, the depthwise kernels, and the
# CPU's skipping of zeros. The last has more pairs than a weight-gradient block lists at once.
_CONVOLUTIONS = (
    (3, 72, 24, 1, 140),
    (2, 16, 56, 2, 70),
    (2, 8, 120, 1, 40),
    (3, 5, 37, 1, 131),
    (35, 3, 2, 2, 20),
    (4, 1, 1, 41, 90),
    (2, 32, 64, 1, 260),
    (1, 8, 8, 1, 4200),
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


def _precisions(bench: Bench) -> tuple[bool, ...]:
    return (False, True) if bench.dtype == "float32" else (False,)


def _operand(bench: Bench, tf32: bool, *shape: int) -> In:
    """For TF32, values that it holds exactly, so that the usual tolerance applies."""
    values = bench.noise(*shape).values
    return In(decode(encode(values, "bfloat16"), "bfloat16") if tf32 else values, bench.dtype)


def _padding(bench: Bench, leading: tuple[int, ...], length: int, groups: int) -> Scratch:
    """Room for rows in which each group is filled up to a multiple of 16 bytes."""
    chunk = 16 // encode([0], bench.dtype).itemsize
    return Scratch((*leading, math.ceil(length / chunk) * chunk * groups), bench.dtype)


def _tile(channels: int) -> int:
    return next(width for width in (32, 64, 128) if channels <= width)


def neighbor_table(bench: Bench) -> Iterator[Call]:
    table = known(_LINE_TABLE.values, "int32")
    yield Call(
        fine=_LINE,
        coarse=_LINE,
        offsets=_ints([[-1], [0], [1]]),
        stride=_ints([1]),
        mirror=None,
        slots=_SLOTS,
        table=table,
    )
    fine = _coords(bench, 4, True)
    out, mirror = Out((27, len(fine)), "int32"), _ints(np.arange(27)[::-1])
    yield Call(
        fine=_ints(fine),
        coarse=_ints(fine),
        offsets=_CUBE,
        stride=_ints([1, 1, 1]),
        mirror=mirror,
        slots=_SLOTS,
        table=out,
    )
    yield Call(
        fine=_ints(fine),
        coarse=_ints(fine // [1, 2, 1, 3]),
        offsets=_CUBE,
        stride=_ints([2, 1, 3]),
        mirror=None,
        slots=_SLOTS,
        table=out,
    )


def parent_table(bench: Bench) -> Iterator[Call]:
    line = Call(parents=_ints([[0, 0], [0, 1], [1, 1]]), offset_of=None, coarse_rows=2)
    yield Call(line, upwards=False, table=known([[0, -1], [1, 2]], "int32"))
    yield Call(line, upwards=True, table=known([[0, -1, -1], [-1, 0, 1]], "int32"))
    # Some rows have no parent.
    parents = np.stack(np.divmod(bench.random.permutation(800)[:500] - 80, 8), 1)
    some = Call(parents=_ints(parents), offset_of=_ints(bench.random.permutation(8)))
    yield Call(some, coarse_rows=90, upwards=False, table=Out((8, 90), "int32"))
    yield Call(some, coarse_rows=90, upwards=True, table=Out((8, 500), "int32"))


def invert_table(bench: Bench) -> Iterator[Call]:
    yield Call(
        table=_ints([[2, -1], [0, 1]]),
        order=_ints([1, 0]),
        inverse=known([[-1, -1, 1], [1, 0, -1]], "int32"),
    )
    table = np.maximum([bench.random.permutation(500)[:300] - 100 for _ in range(5)], -1)
    yield Call(
        table=_ints(table),
        order=_ints(bench.random.permutation(300)),
        inverse=Out((5, 400), "int32"),
    )


def column_keys(bench: Bench) -> Iterator[Call]:
    yield Call(table=_LINE_TABLE, keys=known([4, 2, 3], "int64"))
    for offsets, dtype in ((27, "int32"), (31, "int32"), (125, "int64")):
        yield Call(table=_map(bench, offsets, 300)[0], keys=Out((300,), dtype))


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


def tile_work(bench: Bench) -> Iterator[Call]:
    # One offset in every bundle, and then two offsets in one bundle.
    yield Call(keys=_ints([1] * 128 + [2] + [0] * 130), work=known([20, 10], "int32"))
    yield Call(keys=In(bench.random.integers(0, 2**62, 400), "int64"), work=Out((3,), "int32"))


def reorder_columns(bench: Bench) -> Iterator[Call]:
    yield Call(
        table=_LINE_TABLE,
        columns=In([2, 0, 1], "int64"),
        tiles=None,
        ordered=known([[-1, -1, 0], [2, 0, 1], [-1, 1, -1]], "int32"),
        order=known([2, 0, 1], "int32"),
    )
    table, order = _map(bench, 5, 300)
    yield Call(
        table=table,
        columns=In(order.values, "int64"),
        tiles=In([1, 0], "int64"),
        ordered=Out((5, 300), "int32"),
        order=Out((300,), "int32"),
    )


def _features(bench: Bench, tf32: bool, channels: int) -> In:
    """Half of them are zero, as after a ReLU."""
    values = np.asarray(_operand(bench, tf32, _ROWS, channels).values)
    return In(values * (bench.random.random(values.shape) < 0.5), bench.dtype)


def conv_forward(bench: Bench) -> Iterator[Call]:
    yield Call(
        features=In(_LINE_FEATURES, bench.dtype),
        weight=In([[[1, 0]], [[1, 0]], [[1, 1]]], bench.dtype),
        offset_stride=2,
        depth_stride=2,
        column_stride=1,
        bias=In([0, 8], bench.dtype),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        allow_tf32=False,
        tile=32,
        padded_features=_padding(bench, (3,), 1, 1),
        padded_weight=_padding(bench, (3, 1), 2, 1),
        partials=None,
        out=known([[3, 10], [3, 8], [4, 8]], bench.dtype),
    )
    for tf32, shape in itertools.product(_precisions(bench), _CONVOLUTIONS[:-1]):
        offsets, group_in, group_out, groups, columns = shape
        channels, pads = group_out * groups, group_in % 8 != 0
        table, order = _map(bench, offsets, columns)
        call = Call(
            features=_features(bench, tf32, group_in * groups),
            weight=_operand(bench, tf32, offsets, group_in, channels),
            offset_stride=group_in * channels,
            depth_stride=channels,
            column_stride=1,
            bias=bench.noise(channels) if offsets != 3 else None,
            table=table,
            order=order,
            allow_tf32=tf32,
            tile=_tile(group_out),
            padded_features=_padding(bench, (_ROWS,), group_in, groups) if pads else None,
            padded_weight=_padding(bench, (offsets, group_in), group_out, groups) if pads else None,
            partials=None,
            out=Out((columns, channels), bench.dtype),
        )
        yield call
        # Again with the first tile shared among blocks, and as an input gradient reads the weight.
        call = call | Call(partials=Scratch((2, min(columns, 128), channels), bench.wide))
        if groups == 1:
            call |= Call(offset_stride=-group_in * channels, depth_stride=1, column_stride=group_in)
        yield call


def conv_weight_gradient(bench: Bench) -> Iterator[Call]:
    yield Call(
        features=In(_LINE_FEATURES, bench.dtype),
        grad_out=In([[1, 0], [1, 1], [1, 0]], bench.dtype),
        table=_LINE_TABLE,
        order=_LINE_ORDER,
        allow_tf32=False,
        tile=32,
        padded_features=_padding(bench, (3,), 1, 1),
        padded_gradients=_padding(bench, (3,), 2, 1),
        counts=None,
        partials=Scratch((3, 1, 2), bench.wide),
        out=known([[[1, 1]], [[7, 2]], [[2, 0]]], bench.dtype),
    )
    for tf32, shape in itertools.product(_precisions(bench), _CONVOLUTIONS):
        offsets, group_in, group_out, groups, columns = shape
        offsets, channels, pads = min(offsets, 3), group_out * groups, group_in % 8 != 0
        table, order = _map(bench, offsets, columns)
        counts = Scratch((offsets, math.ceil(columns / 1024) + 1), "int32")
        shares = 4 if offsets > 1 else 1
        yield Call(
            features=_features(bench, tf32, group_in * groups),
            grad_out=_operand(bench, tf32, columns, channels),
            table=table,
            order=order,
            allow_tf32=tf32,
            tile=_tile(group_out),
            padded_features=_padding(bench, (_ROWS,), group_in, groups) if pads else None,
            padded_gradients=_padding(bench, (columns,), group_out, groups) if pads else None,
            counts=counts if columns > 60 else None,
            partials=Scratch((shares + offsets - 1, group_in, channels), bench.wide),
            out=Out((offsets, group_in, channels), bench.dtype),
        )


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


def cut_segments(bench: Bench) -> Iterator[Call]:
    yield Call(
        targets=_ints([-1, 0, 0, 0, 2, 3]),
        piece=2,
        entries=None,
        cuts=known([0, 1, 2, 4, 4, 4, 5], "int64"),
        starts=known([1, 3, 4, 6], "int64"),
    )
    yield Call(
        targets=_ints(np.sort(bench.random.integers(-9, 310, 700))),
        piece=7,
        entries=None,
        cuts=Out((401,), "int64"),
        starts=Out((301,), "int64"),
    )


def _segments(bench: Bench) -> tuple[In, In]:
    rows, starts = (
        bench.random.integers(-1, _ROWS, 500),
        np.sort(bench.random.integers(0, 501, 201)),
    )
    return In(rows, "int64"), In(starts, "int64")


_THREE_SEGMENTS = In([2, -1, 0, 1], "int64"), In([0, 3, 3, 4], "int64")


def segment_sum(bench: Bench) -> Iterator[Call]:
    rows, starts = _THREE_SEGMENTS
    yield Call(
        values=In(_LINE_FEATURES, bench.dtype),
        rows=rows,
        weights=None,
        starts=starts,
        out=known([[5], [0], [2]], bench.wide),
    )
    (rows, starts), weights = _segments(bench), In(bench.random.random(500), bench.wide)
    for channels in (7, 19):  # The CPU has a loop of its own for few.
        yield Call(
            values=bench.noise(_ROWS, channels),
            rows=rows,
            weights=weights,
            starts=starts,
            out=Out((200, channels), bench.wide),
        )
    values = bench.noise(_ROWS, 3)
    yield Call(values=values, rows=rows, weights=None, starts=starts, out=Out((200, 3), "float64"))


def add_pieces(bench: Bench) -> Iterator[Call]:
    # In float32, the first 1 would be lost.
    sums, starts = np.array([[2**24], [1], [-(2**24)], [6]]), In([0, 3, 3, 4], "int64")
    totals, means = known([[1], [0], [6]], bench.wide), known([[0.25], [0.0], [2.0]], bench.wide)
    yield Call(sums=In(sums, bench.wide), starts=starts, divisors=None, out=totals)
    yield Call(sums=In(sums, "float64"), starts=starts, divisors=In([4, 1, 3], "int64"), out=means)
    yield Call(
        sums=In(bench.random.standard_normal((500, 19)), bench.wide),
        starts=_segments(bench)[1],
        divisors=In(bench.random.integers(1, 9, 200), "int64"),
        out=Out((200, 19), bench.wide),
    )


def segment_max(bench: Bench) -> Iterator[Call]:
    rows, starts = _THREE_SEGMENTS
    yield Call(
        values=In(_LINE_FEATURES, bench.dtype),
        rows=rows,
        starts=starts,
        out=known([[4], [0], [2]], bench.dtype),
        winners=known([[2], [-1], [1]], "int32"),
    )
    values = bench.noise(_ROWS, 19)
    rows, starts = _segments(bench)
    yield Call(
        values=values,
        rows=rows,
        starts=starts,
        out=Out((200, 19), bench.dtype),
        winners=Out((200, 19), "int32"),
    )
