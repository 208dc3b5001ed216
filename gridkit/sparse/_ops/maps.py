"""Operators that build maps. csrc/sparse/kernels.h describes a map's table and order."""

from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch, runs_cuda_code
from gridkit.sparse._ops.sites import cacheable, neighbor_table

Map = tuple[Tensor, Tensor]


def _scheduled(table: Tensor) -> Map:
    """On a GPU, rows with the same offsets come together, so that a tile can skip the others."""
    if not runs_cuda_code(table.device):
        return table, torch.arange(table.shape[1], dtype=table.dtype, device=table.device)
    return by_offsets(table)


def by_offsets(table: Tensor) -> Map:
    # Sorting 32-bit keys takes half the passes.
    dtype = torch.int32 if len(table) < 32 else torch.int64
    keys = memory.empty("sparse", table.shape[1:], table, dtype)
    launch("column_keys", table, keys)
    ordered, order = (memory.empty("sparse", like.shape, table) for like in (table, keys))
    launch("reorder_columns", table, keys.argsort(stable=True), ordered, order)
    return ordered, order


def _map_fake(like: Tensor, offsets: int, columns: int) -> Map:
    return like.new_empty(offsets, columns), like.new_empty(columns)


@cacheable
def _neighbors(*arguments: Any) -> Map:
    return _scheduled(neighbor_table(*arguments))


library.define(
    "sparse_neighbors(Tensor fine, Tensor coarse, int[] offsets, int[] stride, int[] mirror) "
    "-> (Tensor, Tensor)",
    _neighbors,
    lambda fine, coarse, offsets, stride, mirror: _map_fake(
        fine, len(offsets) // len(stride), coarse.shape[0]
    ),
)


@cacheable
def _invert(table: Tensor, order: Tensor, rows: int) -> Map:
    inverse = memory.empty("sparse", [len(table), rows], table)
    launch("invert_table", table, order, inverse)
    return _scheduled(inverse)


library.define(
    "sparse_invert(Tensor table, Tensor order, SymInt rows) -> (Tensor, Tensor)",
    _invert,
    lambda table, order, rows: _map_fake(table, table.shape[0], rows),
)

# How the operators that read through a map receive it. The inverse is for the gradient.
MAP_ARGUMENTS = "Tensor table, Tensor order, Tensor? back_table, Tensor? back_order"


def inverse_of(
    table: Tensor, order: Tensor, back_table: Tensor | None, back_order: Tensor | None, rows: int
) -> Map:
    """The forward pass leaves it out if it expects no gradient, as when a model is exported."""
    if back_table is None or back_order is None:
        back: Map = torch.ops.gridkit.sparse_invert(table, order, rows)
        return back
    return back_table, back_order
