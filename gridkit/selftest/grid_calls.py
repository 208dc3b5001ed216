"""Calls of each gridding kernel: one with known values, then seeded ones that reach every path."""

from collections.abc import Iterator

import numpy as np

from gridkit.selftest.calls import Bench, Call, Case, In, Out, known

_BATCH, _COUNT = 2, 333
_KEYS = Out((_BATCH, _COUNT), "int64")
_SCALES = (10, 19)
_BOXES = ((6, 1, 21), (9, 2, 3), (17, 1, 5))  # Scale, neighbourhood, channels.
_SPLATS = (((5, 8, 11), False, 5), ((7, 1, 6), True, 34))  # Size, align_corners, channels.

# At scale 4, p sits at 2p + 2. The last row is padding.
_THREE_POINTS = np.array([[[0.25, -0.25, 0], [0, 0, 0.75], [0, 0, 0]]])
_TWO_POINTS = [[[0, 0, 0], [-1, -1, -1]]]
_ONE_POINT = [[[0.5, -1, 1]]]
_ONE_CELL = [[[[1, 0], [0, 0]], [[0, 0], [3, 0]]]]


def _cloud(bench: Bench, dtype: str, scale: int) -> In:
    """With points on vertices, where rounding picks the cell, and points that must be skipped."""
    points = bench.random.uniform(-1.1, 1.1, (_BATCH, _COUNT, 3))
    points[:, :100] = bench.random.integers(0, scale + 1, (_BATCH, 100, 3)) * 2 / scale - 1
    points[1, -4:] = np.array([[0, 0, 0], [np.nan, 0, 0], [0, -np.inf, 0], [0, 0, 6e4]])
    return In(points, dtype)


def _orders(bench: Bench, kernel: str, *args: In | int) -> list[tuple[In | None, In | None]]:
    """The arguments for a scatter with atomics, and for one in a fixed order."""
    (keys,) = bench.on_cpu(kernel, (*args, _KEYS))
    order = np.argsort(keys, axis=1, kind="stable")
    return [(None, None), (In(np.sort(keys, axis=1), "int64"), In(order, "int64"))]


def gridding_keys(bench: Bench) -> Iterator[Call]:
    yield In(_THREE_POINTS, bench.dtype), 4, known([[166, 173, -1]], "int64")
    for scale in _SCALES:
        yield _cloud(bench, bench.dtype, scale), scale, _KEYS


def gridding_forward(bench: Bench) -> Iterator[Call]:
    grid = np.zeros((1, 4, 4, 4))
    grid[0, 2:4, 1:3, 2], grid[0, 2, 2, 3] = 0.25, 0.5
    yield In(_THREE_POINTS, bench.dtype), None, None, known(grid, bench.wide), known([-1], "int64")
    for scale in _SCALES:
        points, out = _cloud(bench, bench.dtype, scale), Out((_BATCH, *[scale] * 3), bench.wide)
        for order in _orders(bench, "gridding_keys", points, scale):
            yield points, *order, out, Out((1,), "int64") if scale % 2 else None


def gridding_backward(bench: Bench) -> Iterator[Call]:
    _, x, y, z = np.indices((1, 4, 4, 4))
    slopes = known([[[2, 4, 8], [1, 2, -36], [0, 0, 0]]], bench.dtype)
    yield In(_THREE_POINTS, bench.dtype), In(x + 2 * y + 4 * z, bench.dtype), slopes
    for scale in _SCALES:
        out = Out((_BATCH, _COUNT, 3), bench.dtype)
        yield _cloud(bench, bench.dtype, scale), bench.noise(_BATCH, *[scale] * 3), out


def _weights(bench: Bench, scale: int) -> In:
    shape = (_BATCH, scale, scale, scale)
    return In(bench.random.uniform(0.1, 1, shape) * (bench.random.random(shape) < 0.3), bench.dtype)


def reverse_forward(bench: Bench) -> Iterator[Call]:
    yield In(_ONE_CELL, bench.dtype), known([[[0, 0, 0]] * 7 + [[-0.25, -0.25, -1]]], bench.dtype)
    for scale in _SCALES:
        yield _weights(bench, scale), Out((_BATCH, scale**3, 3), bench.dtype)


def reverse_backward(bench: Bench) -> Iterator[Call]:
    gradient = known(np.indices((1, 2, 2, 2))[1] - 0.75, bench.dtype)
    yield In(_ONE_CELL, bench.dtype), In([[[4, 0, 0]] * 8], bench.dtype), gradient
    for scale in _SCALES:
        out = Out((_BATCH, *[scale] * 3), bench.dtype)
        yield _weights(bench, scale), bench.noise(_BATCH, scale**3, 3), out


def sampling_keys(bench: Bench) -> Iterator[Call]:
    yield In(_TWO_POINTS, bench.wide), 2, 1, known([[63, 42]], "int64")
    for scale, reach, _ in _BOXES:
        yield _cloud(bench, bench.wide, scale), scale, reach, _KEYS


def sampling_forward(bench: Bench) -> Iterator[Call]:
    features = In(np.arange(1, 9).reshape(1, 1, 2, 2, 2), bench.dtype)
    samples = np.reshape([[8, 0, 0, 0, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6, 7, 8]], (1, 2, 8, 1))
    yield In(_TWO_POINTS, bench.wide), features, 1, known(samples, bench.dtype)
    for scale, reach, channels in _BOXES:
        features = bench.noise(_BATCH, channels, *[scale] * 3)
        out = Out((_BATCH, _COUNT, (2 * reach) ** 3, channels), bench.dtype)
        yield _cloud(bench, bench.wide, scale), features, reach, out


def sampling_backward(bench: Bench) -> Iterator[Call]:
    reads = known(np.reshape([1, 1, 1, 1, 1, 1, 1, 2], (1, 1, 2, 2, 2)), bench.wide)
    yield In(_TWO_POINTS, bench.wide), In(np.ones((1, 2, 8, 1)), bench.dtype), 1, None, None, reads
    for scale, reach, channels in _BOXES[:2]:
        points = _cloud(bench, bench.wide, scale)
        gradient = bench.noise(_BATCH, _COUNT, (2 * reach) ** 3, channels)
        for order in _orders(bench, "sampling_keys", points, scale, reach):
            yield points, gradient, reach, *order, Out((_BATCH, channels, *[scale] * 3), bench.wide)


def splat_keys(bench: Bench) -> Iterator[Call]:
    yield In(_ONE_POINT, bench.wide), 2, 2, 3, True, known([[73]], "int64")
    for size, aligned, _ in _SPLATS:
        yield _cloud(bench, bench.wide, 10), *size, aligned, _KEYS


def splat_forward(bench: Bench) -> Iterator[Call]:
    grid = np.zeros((1, 1, 2, 2, 3))
    grid[0, 0, 1, 0, 1:] = 1
    two = In([[[2]]], bench.dtype)
    yield In(_ONE_POINT, bench.wide), two, True, None, None, known(grid, bench.wide)
    for size, aligned, channels in _SPLATS:
        points, values = _cloud(bench, bench.wide, 10), bench.noise(_BATCH, _COUNT, channels)
        for order in _orders(bench, "splat_keys", points, *size, aligned):
            yield points, values, aligned, *order, Out((_BATCH, channels, *size), bench.wide)


def splat_backward(bench: Bench) -> Iterator[Call]:
    ramp = In(np.arange(12).reshape(1, 1, 2, 2, 3), bench.dtype)
    outputs = known([[[2, 3, -7.5]]], bench.wide), known([[[7.5]]], bench.dtype)
    yield In(_ONE_POINT, bench.wide), In([[[2]]], bench.dtype), True, ramp, *outputs
    for size, aligned, channels in _SPLATS:
        points, values = _cloud(bench, bench.wide, 10), bench.noise(_BATCH, _COUNT, channels)
        outputs = Out((_BATCH, _COUNT, 3), bench.wide), Out((_BATCH, _COUNT, channels), bench.dtype)
        yield points, values, aligned, bench.noise(_BATCH, channels, *size), *outputs


def nearest_points(bench: Bench) -> Iterator[Call]:
    others = In([[[3, 3, 3], [-1, -1, 0], [0, 0, 1], [1, 0, 0]]], bench.wide)
    yield In(_TWO_POINTS, bench.wide), others, known([[2, 1]], "int64")
    for count in (1, 600):
        others = In(bench.random.integers(-8, 9, (_BATCH, count, 3)) / 7, bench.wide)
        yield _cloud(bench, bench.wide, 10), others, _KEYS


def cell_keys(bench: Bench) -> Iterator[Call]:
    origin = (2**20 << 42) + (2**20 << 21) + 2**20
    yield In(_THREE_POINTS, bench.wide), known([[origin - 2**21, origin, -1]], "int64")
    yield _cloud(bench, bench.wide, 10), _KEYS


def cell_differences(bench: Bench) -> Iterator[Call]:
    pair = In([[[0.75, 0, 0], [0.25, 0, 0]]], bench.wide), 1
    outputs = known([[1, 0]], bench.wide), known([[[2, -0.5, -0.5], [-2, -0.5, -0.5]]], bench.wide)
    yield *pair, In([[0, 0]], "int64"), In([[0, 1]], "int64"), *outputs
    points = In(np.nan_to_num(_cloud(bench, bench.wide, 10).values, neginf=-1) * 2.5, bench.wide)
    outputs = Out((_BATCH, _COUNT), bench.wide), Out((_BATCH, _COUNT, 3), bench.wide)
    yield points, 150, *_orders(bench, "cell_keys", points)[1], *outputs


CASES: tuple[Case, ...] = (
    gridding_keys,
    gridding_forward,
    gridding_backward,
    reverse_forward,
    reverse_backward,
    sampling_keys,
    sampling_forward,
    sampling_backward,
    splat_keys,
    splat_forward,
    splat_backward,
    nearest_points,
    cell_keys,
    cell_differences,
)
