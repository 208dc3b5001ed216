"""Calls of each gridding kernel: one with known values, then seeded ones that reach every path."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridkit.build.check.calls import Bench, Call, In, Out, Scratch, known

_BATCH, _COUNT = 2, 333
_KEYS = Out((_BATCH, _COUNT), "int64")
_SCALES = (10, 19)
_BOXES = ((6, 1, 21), (9, 2, 3), (17, 1, 5))  # Scale, neighbourhood, channels.
_SPLATS = (((5, 8, 11), False, 5), ((7, 1, 6), True, 34))  # Size, align_corners, channels.

# At scale 4, p sits at 2p + 2. The last row is padding.
_THREE_POINTS = np.array([[[0.25, -0.25, 0], [0, 0, 0.75], [0, 0, 0]]])
_TWO_POINTS = [[[0, 0, 0], [-1, -1, -1]]]
_ONE_POINT = [[[0.5, -1, 1]]]
_CROWD = 2100  # Enough points in one cell for their sums to leave float32.
_ONE_CELL = [[[[1, 0], [0, 0]], [[0, 0], [3, 0]]]]


def _cloud(bench: Bench, dtype: str, scale: int) -> In:
    """With points on vertices, where rounding picks the cell, and points that must be skipped."""
    points = bench.random.uniform(-1.1, 1.1, (_BATCH, _COUNT, 3))
    points[:, :100] = bench.random.integers(0, scale + 1, (_BATCH, 100, 3)) * 2 / scale - 1
    points[1, -4:] = np.array([[0, 0, 0], [np.nan, 0, 0], [0, -np.inf, 0], [0, 0, 6e4]])
    return In(points, dtype)


def _orders(bench: Bench, kernel: str, **inputs: In | int) -> list[tuple[In | None, In | None]]:
    """The arguments for a scatter with atomics, and for one in a fixed order."""
    (keys,) = bench.on_cpu(kernel, Call(inputs, keys=_KEYS))
    order = np.argsort(keys, axis=1, kind="stable")
    return [(None, None), (In(np.sort(keys, axis=1), "int64"), In(order, "int64"))]


def _crowded(point: list[float], dtype: str) -> Call:
    """The arguments that every scatter with atomics takes, for a crowd at one point."""
    points = In(np.tile(point, (1, _CROWD, 1)), dtype)
    return Call(points=points, keys=None, order=None, crowds=Scratch((512,), "float64"))


def gridding_keys(bench: Bench) -> Iterator[Call]:
    yield Call(
        points=In(_THREE_POINTS, bench.dtype), scale=4, keys=known([[166, 173, -1]], "int64")
    )
    for scale in _SCALES:
        yield Call(points=_cloud(bench, bench.dtype, scale), scale=scale, keys=_KEYS)


def gridding_forward(bench: Bench) -> Iterator[Call]:
    grid = np.zeros((1, 4, 4, 4))
    grid[0, 2:4, 1:3, 2], grid[0, 2, 2, 3] = 0.25, 0.5
    yield Call(
        points=In(_THREE_POINTS, bench.dtype),
        keys=None,
        order=None,
        crowds=None,
        grid=known(grid, bench.wide),
        rejected=known([-1], "int64"),
    )
    crowd = _crowded([-0.5, -0.5, -0.5], bench.dtype)
    yield Call(crowd, grid=known(np.full((1, 2, 2, 2), _CROWD / 8), bench.wide), rejected=None)
    for scale in _SCALES:
        points, out = (
            _cloud(bench, bench.dtype, scale),
            Out((_BATCH, scale, scale, scale), bench.wide),
        )
        for keys, order in _orders(bench, "gridding_keys", points=points, scale=scale):
            yield Call(
                points=points,
                keys=keys,
                order=order,
                crowds=None,
                grid=out,
                rejected=Out((1,), "int64") if scale % 2 else None,
            )


def gridding_backward(bench: Bench) -> Iterator[Call]:
    _, x, y, z = np.indices((1, 4, 4, 4))
    slopes = known([[[2, 4, 8], [1, 2, -36], [0, 0, 0]]], bench.dtype)
    yield Call(
        points=In(_THREE_POINTS, bench.dtype),
        grad_grid=In(x + 2 * y + 4 * z, bench.dtype),
        grad_points=slopes,
    )
    for scale in _SCALES:
        out = Out((_BATCH, _COUNT, 3), bench.dtype)
        yield Call(
            points=_cloud(bench, bench.dtype, scale),
            grad_grid=bench.noise(_BATCH, scale, scale, scale),
            grad_points=out,
        )


def _weights(bench: Bench, scale: int) -> In:
    shape = (_BATCH, scale, scale, scale)
    return In(bench.random.uniform(0.1, 1, shape) * (bench.random.random(shape) < 0.3), bench.dtype)


def reverse_forward(bench: Bench) -> Iterator[Call]:
    yield Call(
        grid=In(_ONE_CELL, bench.dtype),
        points=known([[[0, 0, 0]] * 7 + [[-0.25, -0.25, -1]]], bench.dtype),
    )
    for scale in _SCALES:
        yield Call(grid=_weights(bench, scale), points=Out((_BATCH, scale**3, 3), bench.dtype))


def reverse_backward(bench: Bench) -> Iterator[Call]:
    gradient = known(np.indices((1, 2, 2, 2))[1] - 0.75, bench.dtype)
    yield Call(
        grid=In(_ONE_CELL, bench.dtype),
        grad_points=In([[[4, 0, 0]] * 8], bench.dtype),
        grad_grid=gradient,
    )
    for scale in _SCALES:
        out = Out((_BATCH, scale, scale, scale), bench.dtype)
        yield Call(
            grid=_weights(bench, scale), grad_points=bench.noise(_BATCH, scale**3, 3), grad_grid=out
        )


def sampling_keys(bench: Bench) -> Iterator[Call]:
    yield Call(
        points=In(_TWO_POINTS, bench.wide), scale=2, neighborhood=1, keys=known([[63, 42]], "int64")
    )
    for scale, reach, _ in _BOXES:
        yield Call(
            points=_cloud(bench, bench.wide, scale), scale=scale, neighborhood=reach, keys=_KEYS
        )


def sampling_forward(bench: Bench) -> Iterator[Call]:
    features = In(np.arange(1, 9).reshape(1, 1, 2, 2, 2), bench.dtype)
    samples = np.reshape([[8, 0, 0, 0, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6, 7, 8]], (1, 2, 8, 1))
    yield Call(
        points=In(_TWO_POINTS, bench.wide),
        features=features,
        neighborhood=1,
        samples=known(samples, bench.dtype),
    )
    for scale, reach, channels in _BOXES:
        features = bench.noise(_BATCH, channels, scale, scale, scale)
        out = Out((_BATCH, _COUNT, (2 * reach) ** 3, channels), bench.dtype)
        yield Call(
            points=_cloud(bench, bench.wide, scale),
            features=features,
            neighborhood=reach,
            samples=out,
        )


def sampling_backward(bench: Bench) -> Iterator[Call]:
    reads = known(np.reshape([1, 1, 1, 1, 1, 1, 1, 2], (1, 1, 2, 2, 2)), bench.wide)
    yield Call(
        points=In(_TWO_POINTS, bench.wide),
        grad_samples=In(np.ones((1, 2, 8, 1)), bench.dtype),
        neighborhood=1,
        keys=None,
        order=None,
        crowds=None,
        grad_features=reads,
    )
    yield Call(
        _crowded([-0.5, -0.5, -0.5], bench.wide),
        grad_samples=In(np.ones((1, _CROWD, 8, 1)), bench.dtype),
        neighborhood=1,
        grad_features=known(np.full((1, 1, 2, 2, 2), _CROWD), bench.wide),
    )
    for scale, reach, channels in _BOXES[:2]:
        points = _cloud(bench, bench.wide, scale)
        gradient = bench.noise(_BATCH, _COUNT, (2 * reach) ** 3, channels)
        for keys, order in _orders(
            bench, "sampling_keys", points=points, scale=scale, neighborhood=reach
        ):
            yield Call(
                points=points,
                grad_samples=gradient,
                neighborhood=reach,
                keys=keys,
                order=order,
                crowds=None,
                grad_features=Out((_BATCH, channels, scale, scale, scale), bench.wide),
            )


def splat_keys(bench: Bench) -> Iterator[Call]:
    yield Call(
        points=In(_ONE_POINT, bench.wide),
        depth=2,
        height=2,
        width=3,
        align_corners=True,
        keys=known([[73]], "int64"),
    )
    for (depth, height, width), aligned, _ in _SPLATS:
        yield Call(
            points=_cloud(bench, bench.wide, 10),
            depth=depth,
            height=height,
            width=width,
            align_corners=aligned,
            keys=_KEYS,
        )


def splat_forward(bench: Bench) -> Iterator[Call]:
    grid = np.zeros((1, 1, 2, 2, 3))
    grid[0, 0, 1, 0, 1:] = 1
    two = In([[[2]]], bench.dtype)
    yield Call(
        points=In(_ONE_POINT, bench.wide),
        values=two,
        align_corners=True,
        keys=None,
        order=None,
        crowds=None,
        grid=known(grid, bench.wide),
    )
    yield Call(
        _crowded([0, 0, 0], bench.wide),
        values=In(np.full((1, _CROWD, 1), 8), bench.dtype),
        align_corners=True,
        grid=known(np.full((1, 1, 2, 2, 2), _CROWD), bench.wide),
    )
    for (depth, height, width), aligned, channels in _SPLATS:
        points, values = _cloud(bench, bench.wide, 10), bench.noise(_BATCH, _COUNT, channels)
        for keys, order in _orders(
            bench,
            "splat_keys",
            points=points,
            depth=depth,
            height=height,
            width=width,
            align_corners=aligned,
        ):
            yield Call(
                points=points,
                values=values,
                align_corners=aligned,
                keys=keys,
                order=order,
                crowds=None,
                grid=Out((_BATCH, channels, depth, height, width), bench.wide),
            )


def splat_backward(bench: Bench) -> Iterator[Call]:
    ramp = In(np.arange(12).reshape(1, 1, 2, 2, 3), bench.dtype)
    yield Call(
        points=In(_ONE_POINT, bench.wide),
        values=In([[[2]]], bench.dtype),
        align_corners=True,
        grad_grid=ramp,
        grad_points=known([[[2, 3, -7.5]]], bench.wide),
        grad_values=known([[[7.5]]], bench.dtype),
    )
    for (depth, height, width), aligned, channels in _SPLATS:
        points, values = _cloud(bench, bench.wide, 10), bench.noise(_BATCH, _COUNT, channels)
        yield Call(
            points=points,
            values=values,
            align_corners=aligned,
            grad_grid=bench.noise(_BATCH, channels, depth, height, width),
            grad_points=Out((_BATCH, _COUNT, 3), bench.wide),
            grad_values=Out((_BATCH, _COUNT, channels), bench.dtype),
        )


def _all_pairs(bench: Bench, a: NDArray[Any], b: NDArray[Any]) -> Call:
    """Whole numbers and halves make many ties, and leave nothing to round."""
    squares = np.zeros((len(a), a.shape[1], b.shape[1]), np.float32)
    for axis in range(3):
        squares += (a[:, :, None, axis] - b[:, None, :, axis]) ** 2
    return Call(
        a=In(a, bench.wide),
        b=In(b, bench.wide),
        nearest=known(np.hstack([a.shape[1] + squares.argmin(2), squares.argmin(1)]), "int64"),
        there=known(squares.min(2), bench.wide),
        back=known(squares.min(1), bench.wide),
    )


def nearest_points(bench: Bench) -> Iterator[Call]:
    line = np.array([[[0, 0, 0], [5, 0, 0], [1, 0, 0], [-1, 0, 0], [3, 0, 0]]])
    yield _all_pairs(bench, line[:, :2], line[:, 2:]) | Call(by_trees=False)
    sizes = [(2, 1, 40, False), (2, 130, 600, False), (2, 40, 1, True), (2, 130, 600, True)]
    if bench.dtype == bench.wide:  # For the CPU's trees, and two launches that build a GPU's.
        sizes.append((1, 800, 4200, True))
    for batch, one, other, by_trees in sizes:
        a, b = (
            bench.random.integers(-6, 7, (batch, n, 3)).astype(np.float32) for n in (one, other)
        )
        yield _all_pairs(bench, a + np.array([0.5, 0, 0], np.float32), b) | Call(by_trees=by_trees)


def cell_keys(bench: Bench) -> Iterator[Call]:
    origin = (2**20 << 42) + (2**20 << 21) + 2**20
    yield Call(
        positions=In(_THREE_POINTS, bench.wide), keys=known([[origin - 2**21, origin, -1]], "int64")
    )
    yield Call(positions=_cloud(bench, bench.wide, 10), keys=_KEYS)


def cell_differences(bench: Bench) -> Iterator[Call]:
    yield Call(
        positions=In([[[0.75, 0, 0], [0.25, 0, 0]]], bench.wide),
        predicted=1,
        keys=In([[0, 0]], "int64"),
        order=In([[0, 1]], "int64"),
        sums=known([[1, 0]], bench.wide),
        slopes=known([[[2, -0.5, -0.5], [-2, -0.5, -0.5]]], bench.wide),
    )
    points = In(np.nan_to_num(_cloud(bench, bench.wide, 10).values, neginf=-1) * 2.5, bench.wide)
    _, (keys, order) = _orders(bench, "cell_keys", positions=points)
    yield Call(
        positions=points,
        predicted=150,
        keys=keys,
        order=order,
        sums=Out((_BATCH, _COUNT), bench.wide),
        slopes=Out((_BATCH, _COUNT, 3), bench.wide),
    )
