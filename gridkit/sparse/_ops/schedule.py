"""Putting a map's columns in the order that suits a GPU."""

import torch
from torch import Tensor

from gridkit.native import memory
from gridkit.native.launch import launch
from gridkit.sparse._ops.tiles import ROWS


def _longest_first(keys: Tensor) -> Tensor | None:
    """The order of the whole tiles. A long one that started late would keep the GPU waiting."""
    work = memory.empty("sparse", [len(keys) // ROWS], keys, torch.int32)
    if len(work) < 2:
        return None
    launch("tile_work", keys=keys, work=work)
    return work.argsort(stable=True, descending=True)


def by_offsets(table: Tensor) -> tuple[Tensor, Tensor]:
    """Rows with the same offsets come together, so that a GPU's tile can skip the others."""
    # Sorting 32-bit keys takes half the passes.
    dtype = torch.int32 if len(table) < 32 else torch.int64
    keys = memory.empty("sparse", table.shape[1:], table, dtype)
    launch("column_keys", table=table, keys=keys)
    # Descending, as the last tile stays in its place, and so should have few offsets.
    keys, columns = keys.sort(stable=True, descending=True)
    ordered = memory.empty("sparse", table.shape, table)
    order = memory.empty("sparse", keys.shape, table)
    tiles = _longest_first(keys)
    launch(
        "reorder_columns", table=table, columns=columns, tiles=tiles, ordered=ordered, order=order
    )
    return ordered, order
