"""Operators that check, make and find coordinates."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch, runs_cuda_code

# The same as kCoordinateLimit in csrc/sparse/sites.h.
COORDINATE_LIMIT = 2**30
# On the fake tensor that holds each point's row: the number of sites.
SITES_OF_ROWS = "_gridkit_sites"
_RANGE = "from -2^30 to 2^30"

# Results are cached beyond the call, and a later training step could not save inference tensors.
cacheable = torch.inference_mode(False)


class Rule(IntEnum):
    """As in csrc/sparse/sites.h."""

    FLOOR = 0
    WINDOW = 1
    GENERATE = 2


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


def hash_slots(coords: Tensor) -> Tensor:
    """Room for a hash table: a power of two, and more than twice the rows."""
    slots = 2 ** (len(coords).bit_length() + 1)
    return memory.empty("sparse", [slots], coords, torch.int64)


def unknown_size() -> Any:
    ctx = torch.library.get_ctx()
    # Without fullgraph=True, torch.compile would break its graph at every new set of sites.
    if ctx._shape_env is not None and torch.__version__ >= "2.13":
        return torch._library.fake_impl.allocate_size(ctx._shape_env)
    return ctx.new_dynamic_size()


def _axes(coords: Tensor) -> int:
    if coords.dim() != 2 or not 2 <= coords.shape[1] <= 5:
        raise ValueError(
            f"sparse: expected coordinates [N, 1 + D] with 1 to 4 axes, found {list(coords.shape)}."
        )
    return coords.shape[1] - 1


def _row(coords: Tensor, row: int) -> str:
    return f"row {row}, {tuple(coords[row].tolist())},"


def _first(wrong: Tensor) -> int | None:
    return int(wrong.byte().argmax()) if wrong.any() else None


def _first_rows(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The first row with the same coordinates as each, and 1 where that is the row itself."""
    first = memory.empty("sparse", [len(coords)], coords)
    is_first = memory.empty("sparse", [len(coords)], coords)
    launch("first_rows", coords=coords, slots=hash_slots(coords), first=first, is_first=is_first)
    return first, is_first


def _numbering(coords: Tensor) -> tuple[dict[str, Any], Tensor]:
    """The inputs of the kernel number_sites, and room for the distinct sites."""
    first, is_first = _first_rows(coords)
    ends = is_first.cumsum_(0, dtype=torch.int32)
    sites = memory.empty("sparse", [int(ends[-1]) if len(ends) else 0, coords.shape[1]], coords)
    return {"coords": coords, "first": first, "ends": ends}, sites


def _outside(coords: Tensor, low: Sequence[int], high: Sequence[int]) -> int | None:
    """The first row that is not within these bounds."""
    rejected = memory.empty("sparse", [1], coords, torch.int64)
    launch(
        "first_outside",
        coords=coords,
        low=integers(low, coords),
        high=integers(high, coords),
        rejected=rejected,
    )
    row = int(rejected)
    return row if row >= 0 else None


def _check_shape(where: str, coords: Tensor, origin: Sequence[int], shape: Sequence[int]) -> None:
    last = [start + side - 1 for start, side in zip(origin, shape, strict=True)]
    if (row := _outside(coords, [0, *origin], [COORDINATE_LIMIT, *last])) is not None:
        start = f" that starts at {tuple(origin)}" if any(origin) else ""
        least = coords[:, 1:].amin(0).tolist()
        fix = "Give a larger shape, move the cloud, or prune it."
        if any(found < first for found, first in zip(least, origin, strict=True)):
            fix = f"The sites start at {tuple(least)}. Move the cloud or prune it"
            fix += ", or give that to SparseTensor.dense as `origin`." if where == "dense" else "."
        raise ValueError(
            f"{where}: {_row(coords, row)} lies outside the shape {tuple(shape)}{start}.\n{fix}"
        )


def _check_range(coords: Tensor, last_item: int) -> None:
    limits = [COORDINATE_LIMIT] * _axes(coords)
    if (row := _outside(coords, [0, *(-n for n in limits)], [last_item, *limits])) is not None:
        if not 0 <= coords[row, 0] <= last_item:
            raise ValueError(
                f"SparseTensor: {_row(coords, row)} has a batch index outside 0 to {last_item:,}.\n"
                "The first column is the batch index. For one cloud, add a column of zeros."
            )
        raise ValueError(
            f"SparseTensor: expected coordinates {_RANGE}, but {_row(coords, row)} is beyond.\n"
            "Move the cloud towards the origin, or use larger voxels."
        )


@cacheable
def _checked(
    coords: Tensor, shape: list[int] | None, batch_size: int | None, distinct: bool
) -> Tensor:
    # Unsigned types have few operators, and narrow ones cannot hold the limit.
    coords = coords if coords.dtype == torch.int32 else coords.long()
    last_item = COORDINATE_LIMIT if batch_size is None else batch_size - 1
    if shape is None:
        _check_range(coords, last_item)
    else:
        # Each check waits for the GPU, so one covers both bounds, and the others only explain.
        origin, last = [0] * len(shape), [side - 1 for side in shape]
        if _outside(coords, [0, *origin], [last_item, *last]) is not None:
            _check_range(coords, last_item)
            _check_shape("SparseTensor", coords, origin, shape)
    # A copy, so that a later change to the caller's tensor cannot make the cached maps wrong.
    coords = coords.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    if distinct:
        first, is_first = _first_rows(coords)
        if len(coords) and not is_first.min():
            row = int(is_first.argmin())
            raise ValueError(
                f"SparseTensor: {_row(coords, row)} repeats row {int(first[row])}.\n"
                'Pass duplicates="sum", "mean", "max" or "first", and check that the first '
                "column is the batch index."
            )
    return coords


def _like_coords(coords: Tensor, *_: object) -> Tensor:
    return coords.new_empty(coords.shape, dtype=torch.int32)


library.define(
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


def _dense_index(coords: Tensor, origin: list[int], shape: list[int]) -> Tensor:
    _check_shape("dense", coords, origin, shape)
    return (coords - integers([0, *origin], coords)).long().T.contiguous()


library.define(
    "sparse_dense_index(Tensor coords, SymInt[] origin, SymInt[] shape) -> Tensor",
    _dense_index,
    lambda coords, *_: coords.new_empty(coords.shape[::-1], dtype=torch.int64),
    waits=True,
)


@cacheable
def _distinct(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sites in order of first appearance, each row's site, and each site's first row."""
    inputs, sites = _numbering(coords)
    rows = memory.empty("sparse", [len(coords)], coords, torch.int64)
    firsts = memory.empty("sparse", [len(sites)], coords, torch.int64)
    launch(
        "number_sites", **inputs, places=None, sites=sites, firsts=firsts, rows=rows, parents=None
    )
    return sites, rows, firsts


def _distinct_fake(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = unknown_size()
    rows, firsts = (coords.new_empty(n, dtype=torch.int64) for n in (coords.shape[0], count))
    setattr(rows, SITES_OF_ROWS, count)
    return coords.new_empty(count, coords.shape[1]), rows, firsts


library.define(
    "sparse_distinct(Tensor coords) -> (Tensor, Tensor, Tensor)",
    _distinct,
    _distinct_fake,
    waits=True,
    cached=True,
)


def _window(offsets: list[int], stride: list[int], like: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets `[K, D]` and the stride `[D]`, on the device."""
    if not stride or min(stride) < 1 or not offsets or len(offsets) % len(stride):
        raise ValueError(
            "sparse: expected a stride above 0 for each axis, and offsets with as many axes, found "
            f"the stride {stride} and offsets of {len(offsets)} numbers."
        )
    both = integers([*offsets, *stride], like).view(-1, len(stride))  # One copy to a GPU.
    return both[:-1], both[-1]


def _most_windows(offsets: list[int], stride: list[int]) -> int:
    """How many windows can hold one site: its offsets in them differ by multiples of the stride."""
    axes = len(stride)
    remainders = [[n % step for n in offsets[axis::axes]] for axis, step in enumerate(stride)]
    return max(Counter(zip(*remainders, strict=True)).values())


def _candidates(
    coords: Tensor,
    offsets: list[int],
    stride: list[int],
    shape: list[int] | None,
    rule: int,
    places: Tensor | None,
) -> Tensor:
    """Every site that is reached, in order and with repeats. It fills in `places`, if given.

    Rows with a batch index of -1 stand for none.
    """
    steps, strides = _window(offsets, stride, coords)
    bounds = None if shape is None else integers(shape, coords)
    reach: dict[str, Any] = {"coords": coords, "offsets": steps, "stride": strides, "shape": bounds}
    each = _most_windows(offsets, stride) if rule == Rule.WINDOW else len(steps)
    room, marks, ends = each * len(coords), None, None
    if room >= 2**31:
        raise ValueError(
            f"sparse: expected a layer to reach fewer than 2^31 sites, repeats included, found "
            f"{each:,} for each of {len(coords):,} rows.\nUse a smaller kernel or batch."
        )
    if each < len(steps) and room > 0:
        marks = memory.empty("sparse", [len(steps) * math.ceil(len(coords) / 32), 2], coords)
        launch("mark_reached", **reach, rule=rule, marks=marks)
        ends = marks[:, 1].cumsum(0, dtype=torch.int32)
        # Reading the true number would wait for a GPU.
        if not runs_cuda_code(coords.device):
            room = min(room, int(ends[-1]))
    sites = memory.empty("sparse", [room, coords.shape[1]], coords)
    # Neither a quotient nor a site within a shape can be out of range.
    may_leave = rule != Rule.FLOOR and shape is None
    rejected = memory.empty("sparse", [1], coords, torch.int64) if may_leave else None
    outputs = {"sites": sites, "places": places, "rejected": rejected}
    launch("reach_sites", **reach, rule=rule, marks=marks, ends=ends, **outputs)
    if rejected is not None and (row := int(rejected)) >= 0:
        raise ValueError(
            f"sparse: expected coordinates {_RANGE}, but {_row(coords, row)} leads to a site "
            "beyond.\nMove the cloud towards the origin."
        )
    return sites


@cacheable
def _reach(
    coords: Tensor, offsets: list[int], stride: list[int], shape: list[int] | None, rule: int
) -> Tensor:
    inputs, sites = _numbering(_candidates(coords, offsets, stride, shape, rule, None))
    launch("number_sites", **inputs, places=None, sites=sites, firsts=None, rows=None, parents=None)
    return sites


library.define(
    "sparse_reach(Tensor coords, int[] offsets, int[] stride, SymInt[]? shape, int rule) -> Tensor",
    _reach,
    lambda coords, *_: coords.new_empty(unknown_size(), coords.shape[1]),
    waits=True,
    cached=True,
)


@cacheable
def _parents(
    coords: Tensor, offsets: list[int], stride: list[int], shape: list[int] | None, rule: int
) -> tuple[Tensor, Tensor]:
    """What `_reach` gives, and for each row its site among those and its position in that one.

    It is for a rule by which a row reaches one site at most. See "Parents" in docs/kernels.md.
    """
    places = memory.empty("sparse", [len(coords), 2], coords)
    inputs, sites = _numbering(_candidates(coords, offsets, stride, shape, rule, places))
    parents = memory.empty("sparse", places.shape, coords)
    launch(
        "number_sites",
        **inputs,
        places=places,
        sites=sites,
        firsts=None,
        rows=None,
        parents=parents,
    )
    return sites, parents


library.define(
    "sparse_parents(Tensor coords, int[] offsets, int[] stride, SymInt[]? shape, int rule) "
    "-> (Tensor, Tensor)",
    _parents,
    lambda coords, *_: (
        coords.new_empty(unknown_size(), coords.shape[1]),
        coords.new_empty(coords.shape[0], 2),
    ),
    waits=True,
    cached=True,
)


def neighbor_table(
    fine: Tensor, coarse: Tensor, offsets: list[int], stride: list[int], mirror: Sequence[int] = ()
) -> Tensor:
    steps, strides = _window(offsets, stride, fine)
    table = memory.empty("sparse", [len(steps), len(coarse)], fine)
    opposite = mirror_rows(mirror, len(steps), fine) if mirror else None
    launch(
        "neighbor_table",
        fine=fine,
        coarse=coarse,
        offsets=steps,
        stride=strides,
        mirror=opposite,
        slots=hash_slots(fine),
        table=table,
    )
    return table


def _find(sites: Tensor, cells: Tensor, offsets: list[int]) -> Tensor:
    """For each offset and cell, the row of the site there, or -1."""
    return neighbor_table(sites, cells, offsets, [1] * _axes(sites)).long()


def _find_fake(sites: Tensor, cells: Tensor, offsets: list[int]) -> Tensor:
    return sites.new_empty(len(offsets) // (sites.shape[1] - 1), cells.shape[0], dtype=torch.int64)


library.define(
    "sparse_find(Tensor sites, Tensor cells, int[] offsets) -> Tensor", _find, _find_fake
)


def _align(sites: Tensor, wanted: Tensor, where: str = "cat") -> Tensor:
    """The row of each wanted site, where both are the same sites."""
    rows = _find(sites, wanted, [0] * _axes(sites))[0]
    if (row := _first(rows < 0)) is None and len(sites) == len(wanted):
        return rows
    found = f"{len(wanted)} and {len(sites)} rows"
    found += "" if row is None else f", and {_row(wanted, row)} in the first only"
    raise ValueError(
        f"{where}: expected tensors on the same sites, found {found}.\n"
        "Give the layer before it `target=` to choose its sites."
    )


library.define(
    'sparse_align(Tensor sites, Tensor wanted, str where="cat") -> Tensor',
    _align,
    lambda sites, wanted, *_: sites.new_empty(wanted.shape[0], dtype=torch.int64),
    waits=True,
)

# An empty tensor as long as the batch: a compiled graph can carry a size only as a shape.
library.define(
    "sparse_batch(Tensor coords) -> Tensor",
    lambda coords: coords.new_empty(int(coords[:, 0].max()) + 1 if len(coords) else 0, 0),
    lambda coords: coords.new_empty(unknown_size(), 0),
    waits=True,
)
