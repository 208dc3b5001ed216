"""Putting a map's columns in the order that suits a GPU."""

import torch
from torch import Tensor

from gridkit.native import memory
from gridkit.native.launch import launch


def by_offsets(table: Tensor) -> tuple[Tensor, Tensor]:
    """Rows with the same offsets come together, so that a GPU's tile can skip the others."""
    # Sorting 32-bit keys takes half the passes.
    dtype = torch.int32 if len(table) < 32 else torch.int64
    keys = memory.empty("sparse", table.shape[1:], table, dtype)
    launch("column_keys", table=table, keys=keys)
    ordered = memory.empty("sparse", table.shape, table)
    order = memory.empty("sparse", keys.shape, table)
    launch(
        "reorder_columns",
        table=table,
        columns=keys.argsort(stable=True),
        ordered=ordered,
        order=order,
    )
    return ordered, order
