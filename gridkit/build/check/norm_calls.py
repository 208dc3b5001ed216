"""Calls of each normalisation kernel: one with known values, then seeded ones."""

import itertools
from collections.abc import Iterator

import numpy as np

from gridkit.build.check.calls import Bench, Call, In, InOut, Out, known

# Several runs with a short last one. Rows that are no whole chunks, that are, and that several of
# a GPU's blocks divide.
_SHAPES = (519, 37), (700, 48), (5, 1030)
_ONE_CLOUD = Call(entries=None, starts=None, group=1)


def _by_hand(bench: Bench) -> Call:
    """With a mean of 3 and a variance of 4, the outputs are -2, 4, 4 and -2 before the ReLU."""
    return Call(
        _ONE_CLOUD,
        features=In([[1], [5], [5], [1]], bench.dtype),
        gain=In([6], bench.wide),
        shift=In([1], bench.wide),
        eps=12.0,
        residual=None,
        relu=True,
        from_batch=True,
    )


def _per_channel(bench: Bench, channels: int, *names: str) -> Call:
    return {name: In(bench.noise(channels).values, bench.wide) for name in names}


def _seeded(bench: Bench) -> Iterator[tuple[int, int, Call]]:
    for (rows, channels), from_batch in itertools.product(_SHAPES, (False, True)):
        call = Call(
            _ONE_CLOUD, features=bench.noise(rows, channels), eps=0.1, from_batch=from_batch
        )
        if from_batch:
            parameters = _per_channel(bench, channels, "gain", "shift")
            yield rows, channels, Call(call, **parameters, residual=None, relu=False)
        else:  # The statistics are given, so that every device rounds the sum and cuts it alike.
            parameters = Call(gain=bench.noise(channels), shift=bench.noise(channels))
            residual = bench.noise(rows, channels)
            yield rows, channels, Call(call, **parameters, residual=residual, relu=True)


def _clouds(bench: Bench) -> Call:
    """Groups of 4 of 24 channels, and 900 rows in a long cloud, an empty one and a short one."""
    return Call(
        features=bench.noise(900, 24),
        entries=In(bench.random.permutation(900), "int32"),
        starts=In([0, 880, 880, 900], "int64"),
        group=4,
        **_per_channel(bench, 24, "gain", "shift"),
        eps=0.1,
        residual=None,
        relu=False,
        from_batch=True,
    )


def batch_norm(bench: Bench) -> Iterator[Call]:
    yield Call(
        _by_hand(bench),
        mean=InOut([1], bench.wide, [2.5]),
        variance=InOut([4], bench.wide, [5]),
        batches=InOut([6], "int64", [7]),
        momentum=0.75,
        statistics=known([[3], [4]], bench.wide),
        out=known([[0], [4], [4], [0]], bench.dtype),
    )
    for rows, channels, given in _seeded(bench):
        yield Call(
            given,
            mean=InOut(bench.noise(channels).values, bench.dtype),
            variance=InOut(bench.random.random(channels), bench.dtype),
            batches=InOut([2], "int64"),
            momentum=-1.0,
            statistics=Out((2, channels), bench.wide),
            out=Out((rows, channels), bench.dtype),
        )
    running = Call(mean=None, variance=None, batches=None, momentum=0.0)
    yield _clouds(bench) | Call(
        running, statistics=Out((2, 72), bench.wide), out=Out((900, 24), bench.dtype)
    )


def batch_norm_backward(bench: Bench) -> Iterator[Call]:
    yield Call(
        _by_hand(bench),
        grad_out=In([[9], [16], [48], [9]], bench.dtype),
        statistics=In([[3], [4]], bench.wide),
        grad_features=known([[-18], [-6], [42], [-18]], bench.dtype),
        grad_residual=None,
        grad_gain=known([32], bench.wide),
        grad_shift=known([64], bench.wide),
    )
    for rows, channels, given in _seeded(bench):
        statistics = np.stack(
            [np.asarray(bench.noise(channels).values), bench.random.random(channels)]
        )
        of_a_parameter = Out((channels,), bench.wide if given["from_batch"] else bench.dtype)
        of_the_rows = Out((rows, channels), bench.dtype)
        yield Call(
            given,
            grad_out=bench.noise(rows, channels),
            statistics=In(statistics, bench.wide),
            grad_features=of_the_rows,
            grad_residual=None if given["residual"] is None else of_the_rows,
            grad_gain=of_a_parameter,
            grad_shift=of_a_parameter,
        )
    yield Call(
        _clouds(bench),
        grad_out=bench.noise(900, 24),
        statistics=In(bench.random.random((2, 72)), bench.wide),
        grad_features=Out((900, 24), bench.dtype),
        grad_residual=None,
        grad_gain=Out((24,), bench.wide),
        grad_shift=Out((24,), bench.wide),
    )


def layer_norm_backward(bench: Bench) -> Iterator[Call]:
    yield Call(
        grad_out=In([[1, 0, 0, 0]], bench.wide),
        features=In([[1, 5, 1, 5]], bench.wide),
        mean=In([[3]], bench.wide),
        scale=In([[0.5]], bench.wide),
        weight=In([4, 1, 1, 1], bench.wide),
        sums=known([[1, 0, 0, 0], [-1, 0, 0, 0]], bench.wide),
        grad_features=known([[1, 0, -1, 0]], bench.wide),
    )
    rows, channels = _SHAPES[0]
    yield Call(
        grad_out=In(bench.noise(rows, channels).values, bench.wide),
        features=In(bench.noise(rows, channels).values, bench.wide),
        mean=In(bench.noise(rows, 1).values, bench.wide),
        scale=In(bench.noise(rows, 1).values, bench.wide),
        **_per_channel(bench, channels, "weight"),
        sums=Out((2, channels), bench.wide),
        grad_features=Out((rows, channels), bench.wide),
    )
