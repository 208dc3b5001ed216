"""Calls of each normalisation kernel: one with known values, then seeded ones."""

import itertools
from collections.abc import Iterator

from gridkit.selftest.calls import Bench, Call, In, Out, Scratch, known

# Several runs with a short last one, and more channels than the CPU takes at a time.
_SHAPES = (519, 37), (5, 1030)


def _partials(bench: Bench, rows: int, each: int, channels: int) -> Scratch:
    return Scratch((-(-rows // 256), each, channels), bench.wide)


def _by_hand(bench: Bench) -> Call:
    """The centred features are -2, 0 and 2, and the outputs -3, 1 and 5 before the ReLU."""
    return Call(
        features=In([[1], [3], [5]], bench.dtype),
        mean=In([3], bench.wide),
        scale=In([2], bench.wide),
        bias=In([1], bench.wide),
        relu=True,
    )


def _per_channel(bench: Bench, channels: int, *names: str) -> Call:
    return {name: In(bench.noise(channels).values, bench.wide) for name in names}


def _seeded(bench: Bench) -> Iterator[tuple[int, int, Call]]:
    for (rows, channels), relu in itertools.product(_SHAPES, (False, True)):
        given = _per_channel(bench, channels, "mean", "scale", "bias")
        yield rows, channels, Call(features=bench.noise(rows, channels), **given, relu=relu)


def batch_statistics(bench: Bench) -> Iterator[Call]:
    yield Call(
        features=In([[1, 7], [5, 7]], bench.dtype),
        partials=_partials(bench, 2, 3, 2),
        mean=known([3, 7], bench.wide),
        variance=known([4, 0], bench.wide),
    )
    for rows, channels in _SHAPES:
        yield Call(
            features=bench.noise(rows, channels),
            partials=_partials(bench, rows, 3, channels),
            mean=Out((channels,), bench.wide),
            variance=Out((channels,), bench.wide),
        )


def batch_norm(bench: Bench) -> Iterator[Call]:
    yield Call(_by_hand(bench), out=known([[0], [1], [5]], bench.dtype))
    for rows, channels, given in _seeded(bench):
        yield Call(given, out=Out((rows, channels), bench.dtype))


def batch_norm_sums(bench: Bench) -> Iterator[Call]:
    yield Call(
        _by_hand(bench),
        grad_out=In([[1], [2], [4]], bench.dtype),
        partials=_partials(bench, 3, 2, 1),
        sums=known([[6], [8]], bench.wide),
    )
    for rows, channels, given in _seeded(bench):
        yield Call(
            given,
            grad_out=bench.noise(rows, channels),
            partials=_partials(bench, rows, 2, channels),
            sums=Out((2, channels), bench.wide),
        )


def batch_norm_backward(bench: Bench) -> Iterator[Call]:
    yield Call(
        _by_hand(bench),
        grad_out=In([[1], [2], [4]], bench.dtype),
        level=In([1], bench.wide),
        slope=In([3], bench.wide),
        grad_features=known([[10], [2], [-6]], bench.dtype),
    )
    for rows, channels, given in _seeded(bench):
        yield Call(
            given | _per_channel(bench, channels, "level", "slope"),
            grad_out=bench.noise(rows, channels),
            grad_features=Out((rows, channels), bench.dtype),
        )


def layer_norm_backward(bench: Bench) -> Iterator[Call]:
    yield Call(
        grad_out=In([[1, 0, 0, 0]], bench.wide),
        features=In([[1, 5, 1, 5]], bench.wide),
        mean=In([[3]], bench.wide),
        scale=In([[0.5]], bench.wide),
        weight=In([4, 1, 1, 1], bench.wide),
        partials=_partials(bench, 1, 2, 4),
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
        partials=_partials(bench, rows, 2, channels),
        sums=Out((2, channels), bench.wide),
        grad_features=Out((rows, channels), bench.wide),
    )
