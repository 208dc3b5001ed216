"""Operators that check coordinates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch

# The same as kCoordinateLimit in csrc/sparse/sites.h.
COORDINATE_LIMIT = 2**30
RANGE = "from -2^30 to 2^30"

Integers = Sequence[int]
# What must be in place once a trace has a number of rows that it does not know.
BEFORE_AN_UNKNOWN_SIZE: list[Callable[[], None]] = []


def integers(values: Sequence[int], like: Tensor) -> Tensor:
    return memory.constant(values, torch.int32, like.device)


def mirror_rows(mirror: Sequence[int], offsets: int, like: Tensor) -> Tensor:
    if sorted(mirror) != list(range(offsets)):
        raise ValueError(
            f"sparse: expected a mirror that names each of {offsets} offsets once, found {mirror}."
        )
    return integers(mirror, like)


def row_order(coords: Tensor) -> Tensor:
    """The rows that sort int32 `[N, C]` by the first column, then the second, and so on."""
    wide = coords.long()
    if wide.shape[1] % 2:
        wide = torch.nn.functional.pad(wide, (1, 0))
    # Two columns fit in one key, and this is many times faster than torch.unique(dim=0).
    *majors, minor = (wide[:, ::2] * 2**32 + wide[:, 1::2]).unbind(1)
    order = minor.argsort()
    for major in reversed(majors):
        order = order[major[order].argsort(stable=True)]
    return order


def unknown_size(source: Tensor) -> Any:
    """For a trace, the number of sites that the rows of `source` lead to."""
    # An empty cloud gets a graph of its own. Inductor reads from it only if no row is asked for.
    if isinstance(source.shape[0], int) and source.shape[0] == 0:
        return 0
    for prepare in BEFORE_AN_UNKNOWN_SIZE:
        prepare()
    ctx = torch.library.get_ctx()
    # Without fullgraph=True, torch.compile would break its graph at every new set of sites.
    if ctx._shape_env is not None and torch.__version__ >= "2.13":
        return torch._library.fake_impl.allocate_size(ctx._shape_env)
    return ctx.new_dynamic_size()


def axes_of(coords: Tensor) -> int:
    if coords.dim() != 2 or not 2 <= coords.shape[1] <= 5:
        raise ValueError(
            f"sparse: expected coordinates [N, 1 + D] with 1 to 4 axes, found {list(coords.shape)}."
        )
    return coords.shape[1] - 1


def described_row(coords: Tensor, row: int) -> str:
    return f"row {row}, {tuple(coords[row].tolist())},"


def first_true(wrong: Tensor) -> int | None:
    return int(wrong.byte().argmax()) if wrong.any() else None


def new_verdict(like: Tensor) -> Tensor:
    """Two numbers that a kernel leaves for the host. Reading them waits for the GPU, once."""
    return memory.empty("sparse", [2], like, torch.int64)


def check_bounds(coords: Tensor, low: Integers, high: Integers, verdict: Tensor) -> Tensor:
    """The verdict begins with the first row that is not within these bounds, or -1."""
    launch(
        "check_sites", coords=coords, low=low, high=high, distinct=False, copy=None, verdict=verdict
    )
    return verdict


def _outside(coords: Tensor, low: Integers, high: Integers) -> int | None:
    row: int = check_bounds(coords, low, high, new_verdict(coords)).tolist()[0]
    return row if row >= 0 else None


def bounds_of(origin: Integers, shape: Integers) -> tuple[Integers, Integers]:
    last = [start + side - 1 for start, side in zip(origin, shape, strict=True)]
    return [0, *origin], [COORDINATE_LIMIT, *last]


def _check_shape(where: str, coords: Tensor, origin: Sequence[int], shape: Sequence[int]) -> None:
    if (row := _outside(coords, *bounds_of(origin, shape))) is not None:
        start = f" that starts at {tuple(origin)}" if any(origin) else ""
        least = coords[:, 1:].amin(0).tolist()
        fix = "Give a larger shape, move the cloud, or prune it."
        if any(found < first for found, first in zip(least, origin, strict=True)):
            fix = f"The sites start at {tuple(least)}. Move the cloud or prune it"
            fix += ", or give that to SparseTensor.dense as `origin`." if where == "dense" else "."
        raise ValueError(
            f"{where}: {described_row(coords, row)} lies outside the shape {tuple(shape)}{start}."
            f"\n{fix}"
        )


def _check_range(coords: Tensor, last_item: int) -> None:
    limits = [COORDINATE_LIMIT] * axes_of(coords)
    if (row := _outside(coords, [0, *(-n for n in limits)], [last_item, *limits])) is not None:
        if not 0 <= coords[row, 0] <= last_item:
            raise ValueError(
                f"SparseTensor: {described_row(coords, row)} has a batch index outside 0 to "
                f"{last_item:,}.\n"
                "The first column is the batch index. For one cloud, add a column of zeros."
            )
        raise ValueError(
            f"SparseTensor: expected coordinates {RANGE}, but {described_row(coords, row)} is "
            "beyond.\nMove the cloud towards the origin, or use larger voxels."
        )


def checked_copy(
    coords: Tensor, shape: Integers | None, batch_size: int | None, distinct: bool, verdict: Tensor
) -> Tensor:
    """A copy, so that a later change to the caller's tensor cannot make the cached maps wrong."""
    last_item = COORDINATE_LIMIT if batch_size is None else batch_size - 1
    axes = axes_of(coords)
    if shape is None:
        low, high = [0] + [-COORDINATE_LIMIT] * axes, [last_item] + [COORDINATE_LIMIT] * axes
    else:
        low, high = [0] * (1 + axes), [last_item] + [side - 1 for side in shape]
    copy = memory.empty("sparse", coords.shape, coords, torch.int32)
    launch(
        "check_sites",
        coords=coords,
        low=low,
        high=high,
        distinct=distinct,
        copy=copy,
        verdict=verdict,
    )
    return copy


class RepeatedSiteError(ValueError):
    def __init__(self, message: str, found: str = "") -> None:
        super().__init__(message)
        self.found = found  # Which row repeats which, for a drop-in's own message.


def _checked(
    coords: Tensor, shape: Integers | None, batch_size: int | None, distinct: bool
) -> Tensor:
    # Unsigned types have few operators, and narrow ones cannot hold the limit.
    coords = coords if coords.dtype == torch.int32 else coords.long()
    copy = checked_copy(coords, shape, batch_size, distinct, verdict := new_verdict(coords))
    outside, repeated = verdict.tolist()
    if outside >= 0:  # These find out why.
        _check_range(coords, COORDINATE_LIMIT if batch_size is None else batch_size - 1)
        _check_shape("SparseTensor", coords, [0] * len(shape or ()), shape or ())
    if repeated >= 0:
        first = first_true((copy == copy[repeated]).all(1))
        found = f"{described_row(copy, repeated)} repeats row {first}"
        raise RepeatedSiteError(
            f'SparseTensor: {found}.\nPass duplicates="sum", "mean", "max" or "first", and check '
            "that the first column is the batch index.",
            found,
        )
    return copy


def _like_coords(coords: Tensor, *_: object) -> Tensor:
    return coords.new_empty(coords.shape, dtype=torch.int32)


sparse_checked = library.define(
    "sparse_checked(Tensor coords, SymInt[]? shape, SymInt? batch_size, bool distinct) -> Tensor",
    _checked,
    _like_coords,
    waits=True,
    cached=True,
)


def _unchanged(coords: Tensor, before: Tensor) -> Tensor:
    if not torch.equal(coords, before):
        raise ValueError(
            "SparseTensor: expected the coordinates that its maps were built for, found them "
            "changed in place, which compiled code cannot follow.\n"
            "Make a new SparseTensor from the changed coordinates."
        )
    return torch.ones((), dtype=torch.bool, device="cpu")


library.define(
    "sparse_unchanged(Tensor coords, Tensor before) -> Tensor",
    _unchanged,
    lambda *_: torch.empty((), dtype=torch.bool, device="cpu"),
    waits=True,
)


def index_from(coords: Tensor, origin: Integers) -> Tensor:
    return (coords - integers([0, *origin], coords)).long().T.contiguous()


def _dense_index(coords: Tensor, origin: Integers, shape: Integers) -> Tensor:
    _check_shape("dense", coords, origin, shape)
    return index_from(coords, origin)


library.define(
    "sparse_dense_index(Tensor coords, SymInt[] origin, SymInt[] shape) -> Tensor",
    _dense_index,
    lambda coords, *_: coords.new_empty(coords.shape[::-1], dtype=torch.int64),
    waits=True,
)


def _sorted(coords: Tensor) -> Tensor:
    axes_of(coords)
    return coords[row_order(coords)]


sparse_sorted = library.define(
    "sparse_sorted(Tensor coords) -> Tensor",
    _sorted,
    lambda coords: coords.new_empty(coords.shape),
    cached=True,
)


# An empty tensor as long as the batch: a compiled graph can carry a size only as a shape.
library.define(
    "sparse_batch(Tensor coords) -> Tensor",
    lambda coords: coords.new_empty(int(coords[:, 0].max()) + 1 if len(coords) else 0, 0),
    lambda coords: coords.new_empty(unknown_size(coords), 0),
    waits=True,
)
