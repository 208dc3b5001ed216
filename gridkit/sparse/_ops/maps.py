"""Operators that build maps. See "Maps" and "Packed maps" in docs/kernels.md."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import emulates_cuda, launch
from gridkit.sparse._ops.levels import count_offsets
from gridkit.sparse._ops.sites import Integers, axes_of, described_row, first_true


class Map(NamedTuple):
    """Output row `order[m]` reads input row `table[k, m]` at offset k, or nothing if that is -1."""

    table: Tensor
    order: Tensor


# Each operator that makes a map ends with these. Only the CPU packs. Any other map's columns are
# sorted for a GPU if there are at least `sort_from`, and never for 0.
_FORM = "bool packs, int sort_from=0"


def _build(
    kernel: str, like: Tensor, size: list[int], packs: bool, sort_from: int, **given: Any
) -> Map:
    sorts = 0 < sort_from <= size[1]
    packs = packs and not (like.is_cuda or emulates_cuda())
    table = memory.empty("sparse", size, like)
    if packs:
        launch(kernel, **given, sorts=False, table=table, order=None)
        return _packed(table)
    order = memory.empty("sparse", size[1:], like)
    launch(kernel, **given, sorts=sorts, table=table, order=order)
    return Map(table, order)


def may_pack(offsets: int, columns: int) -> bool:
    """A packed table's size depends on its content, which a traced graph is better without."""
    return not torch.compiler.is_compiling() and offsets * columns < 2**30


def _packed(table: Tensor) -> Map:
    offsets, columns = table.shape
    marks = memory.empty("sparse", [offsets * math.ceil(columns / 32), 2], table)
    launch("mark_present", table=table, marks=marks)
    ends = marks[:, 1].cumsum(0, dtype=torch.int32)
    size = marks.numel() + (int(ends[-1]) if columns else 0)
    packed = memory.empty("sparse", [offsets, math.ceil(size / offsets)], table)
    launch("pack_entries", table=table, marks=marks, ends=ends, packed=packed)
    return Map(packed, table.new_empty(columns, 0))


def count_pairs(found: Map) -> int:
    """The entries that exist. It waits for the GPU."""
    if found.order.dim() == 1:
        return int((found.table >= 0).sum())
    marks_end = 2 * len(found.table) * math.ceil(len(found.order) / 32)
    if marks_end == 0:
        return 0
    # The entries run from the end of the marks to the end of the last mark's group.
    bits, start = found.table.flatten()[marks_end - 2 : marks_end].tolist()
    return int(start + (bits % 2**32).bit_count() - marks_end)


def _map_fake(like: Tensor, offsets: int, columns: int, packs: bool) -> tuple[Tensor, Tensor]:
    if packs and not like.is_cuda:
        size = torch.library.get_ctx().new_dynamic_size()
        return like.new_empty(offsets, size), like.new_empty(columns, 0)
    return like.new_empty(offsets, columns), like.new_empty(columns)


def _neighbors(
    fine: Tensor,
    coarse: Tensor,
    offsets: Integers,
    stride: Integers,
    mirror: Integers | None,
    packs: bool,
    sort_from: int = 0,
) -> Map:
    size = [count_offsets(offsets, stride), coarse.shape[0]]
    given = {"fine": fine, "coarse": coarse, "offsets": offsets, "stride": stride, "mirror": mirror}
    return _build("neighbor_map", fine, size, packs, sort_from, **given)


sparse_neighbors = library.define(
    "sparse_neighbors(Tensor fine, Tensor coarse, int[] offsets, int[] stride, int[]? mirror, "
    f"{_FORM}) -> (Tensor, Tensor)",
    _neighbors,
    lambda fine, coarse, offsets, stride, mirror, packs, *_: _map_fake(
        fine, len(offsets) // len(stride), coarse.shape[0], packs
    ),
    cached=True,
)


def _parent_map(
    parents: Tensor,
    offset_of: Integers,
    coarse_rows: int,
    upwards: bool,
    packs: bool,
    sort_from: int = 0,
) -> Map:
    """`offset_of` names the offset at each position of a parent's window."""
    size = [len(offset_of), parents.shape[0] if upwards else coarse_rows]
    given = {"offset_of": offset_of, "coarse_rows": coarse_rows, "upwards": upwards}
    return _build("parent_map", parents, size, packs, sort_from, parents=parents, **given)


sparse_parent_map = library.define(
    "sparse_parent_map(Tensor parents, int[] offset_of, SymInt coarse_rows, bool upwards, "
    f"{_FORM}) -> (Tensor, Tensor)",
    _parent_map,
    lambda parents, offset_of, coarse_rows, upwards, packs, *_: _map_fake(
        parents, len(offset_of), parents.shape[0] if upwards else coarse_rows, packs
    ),
    cached=True,
)


def _invert(table: Tensor, order: Tensor, rows: int, packs: bool, sort_from: int = 0) -> Map:
    given = {"given_table": table, "given_order": order}
    return _build("inverse_map", table, [table.shape[0], rows], packs, sort_from, **given)


sparse_invert = library.define(
    f"sparse_invert(Tensor table, Tensor order, SymInt rows, {_FORM}) -> (Tensor, Tensor)",
    _invert,
    lambda table, order, rows, packs, *_: _map_fake(table, table.shape[0], rows, packs),
    cached=True,
)

# How the operators that read through a map receive it. The inverse is for the gradient.
MAP_ARGUMENTS = "Tensor table, Tensor order, Tensor? back_table, Tensor? back_order"


def inverse_of(
    table: Tensor, order: Tensor, back_table: Tensor | None, back_order: Tensor | None, rows: int
) -> Map:
    """The forward pass leaves it out if it expects no gradient, as when a model is exported."""
    if back_table is None or back_order is None:
        return Map(*sparse_invert(table, order, rows, False, 0))
    return Map(back_table, back_order)


def neighbor_table(fine: Tensor, coarse: Tensor, offsets: Integers, stride: Integers) -> Tensor:
    """A plain table, whose columns are the coarse rows in their order."""
    table: Tensor = sparse_neighbors(fine, coarse, offsets, stride, None, False)[0]
    return table


def _find(sites: Tensor, cells: Tensor, offsets: list[int]) -> Tensor:
    """For each offset and cell, the row of the site there, or -1."""
    return _neighbors(sites, cells, offsets, [1] * axes_of(sites), None, False).table.long()


def _find_fake(sites: Tensor, cells: Tensor, offsets: list[int]) -> Tensor:
    return sites.new_empty(len(offsets) // (sites.shape[1] - 1), cells.shape[0], dtype=torch.int64)


library.define(
    "sparse_find(Tensor sites, Tensor cells, int[] offsets) -> Tensor", _find, _find_fake
)


def _align(sites: Tensor, wanted: Tensor, where: str = "cat") -> Tensor:
    """The row of each wanted site, where both are the same sites."""
    rows = _find(sites, wanted, [0] * axes_of(sites))[0]
    if (row := first_true(rows < 0)) is None and len(sites) == len(wanted):
        return rows
    found = f"{len(wanted)} and {len(sites)} rows"
    found += "" if row is None else f", and {described_row(wanted, row)} in the first only"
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
