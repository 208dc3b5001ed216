"""Operators that build maps. See "Maps" and "Packed maps" in docs/kernels.md."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch, runs_cuda_code
from gridkit.sparse._ops.schedule import by_offsets
from gridkit.sparse._ops.sites import cacheable, integers, neighbor_table


class Map(NamedTuple):
    """Output row `order[m]` reads input row `table[k, m]` at offset k, or nothing if that is -1."""

    table: Tensor
    order: Tensor


def _scheduled(table: Tensor, packs: bool) -> Map:
    if runs_cuda_code(table.device):
        return Map(*by_offsets(table))
    if packs:
        return _packed(table)
    return Map(table, torch.arange(table.shape[1], dtype=table.dtype, device=table.device))


def may_pack(offsets: Sequence[int] | Tensor, columns: int) -> bool:
    """A packed table's size depends on its content, which a traced graph is better without."""
    return not torch.compiler.is_compiling() and len(offsets) * columns < 2**30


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


@cacheable
def _neighbors(
    fine: Tensor,
    coarse: Tensor,
    offsets: list[int],
    stride: list[int],
    mirror: list[int] | None,
    packs: bool,
) -> Map:
    return _scheduled(neighbor_table(fine, coarse, offsets, stride, mirror or ()), packs)


library.define(
    "sparse_neighbors(Tensor fine, Tensor coarse, int[] offsets, int[] stride, int[]? mirror, "
    "bool packs) -> (Tensor, Tensor)",
    _neighbors,
    lambda fine, coarse, offsets, stride, mirror, packs: _map_fake(
        fine, len(offsets) // len(stride), coarse.shape[0], packs
    ),
    cached=True,
)


@cacheable
def _parent_map(
    parents: Tensor, offset_of: list[int], coarse_rows: int, upwards: bool, packs: bool
) -> Map:
    """`offset_of` names the offset at each position of a parent's window."""
    in_order = list(range(len(offset_of)))
    if not offset_of or sorted(offset_of) != in_order:
        raise ValueError(f"sparse: expected a position for each offset, found {offset_of}.")
    columns = len(parents) if upwards else coarse_rows
    table = memory.empty("sparse", [len(offset_of), columns], parents)
    launch(
        "parent_table",
        parents=parents,
        offset_of=None if offset_of == in_order else integers(offset_of, parents),
        coarse_rows=coarse_rows,
        upwards=upwards,
        table=table,
    )
    return _scheduled(table, packs)


library.define(
    "sparse_parent_map(Tensor parents, int[] offset_of, SymInt coarse_rows, bool upwards, "
    "bool packs) -> (Tensor, Tensor)",
    _parent_map,
    lambda parents, offset_of, coarse_rows, upwards, packs: _map_fake(
        parents, len(offset_of), parents.shape[0] if upwards else coarse_rows, packs
    ),
    cached=True,
)


@cacheable
def _invert(table: Tensor, order: Tensor, rows: int, packs: bool) -> Map:
    inverse = memory.empty("sparse", [len(table), rows], table)
    launch("invert_table", table=table, order=order, inverse=inverse)
    return _scheduled(inverse, packs)


library.define(
    "sparse_invert(Tensor table, Tensor order, SymInt rows, bool packs) -> (Tensor, Tensor)",
    _invert,
    lambda table, order, rows, packs: _map_fake(table, table.shape[0], rows, packs),
    cached=True,
)

# How the operators that read through a map receive it. The inverse is for the gradient.
MAP_ARGUMENTS = "Tensor table, Tensor order, Tensor? back_table, Tensor? back_order"


def inverse_of(
    table: Tensor, order: Tensor, back_table: Tensor | None, back_order: Tensor | None, rows: int
) -> Map:
    """The forward pass leaves it out if it expects no gradient, as when a model is exported."""
    if back_table is None or back_order is None:
        return Map(*torch.ops.gridkit.sparse_invert(table, order, rows, False))
    return Map(back_table, back_order)
