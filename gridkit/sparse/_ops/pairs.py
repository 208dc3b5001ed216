"""A map's lists of pairs, from which a GPU computes the weight gradients of all its layers."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from gridkit.native import library, memory, streams
from gridkit.native.launch import emulates_cuda, launch

_RUN = 64  # PairLists::kRun in csrc/sparse/pairs.h.
_KEPT = "_gridkit_pairs"


class _Kept(NamedTuple):
    pairs: Tensor
    order: Tensor
    versions: tuple[int, int]  # Of the table and the order that they were made from.


def _shape(table: Tensor, order: Tensor) -> list[int]:
    return [table.shape[0], 2 + (order.shape[0] + _RUN - 1) // _RUN * _RUN, 2]


def list_pairs(table: Tensor, order: Tensor) -> Tensor:
    pairs = memory.empty("convolution", _shape(table, order), table)
    launch("list_pairs", table=table, order=order, pairs=pairs)
    return pairs


sparse_pairs = library.define(
    "sparse_pairs(Tensor table, Tensor order) -> Tensor",
    list_pairs,
    lambda table, order: table.new_empty(_shape(table, order)),
)


def pairs_of(table: Tensor, order: Tensor) -> Tensor | None:
    """None for the CPU, which needs none. They stay with the table.

    They are twice its size. So they are made in the backward pass, after the peak of the memory.
    """
    if not (table.is_cuda or emulates_cuda()):
        return None
    # A tracer must see them made, and a compiler then makes them once by itself.
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0:
        return cast(Tensor, sparse_pairs(table, order))
    versions = table._version, order._version
    kept: _Kept | None = getattr(table, _KEPT, None)
    if kept is None or kept.order is not order or kept.versions != versions:
        kept = _Kept(sparse_pairs(table, order), order, versions)
        if not streams.capturing(table.device):
            streams.publish(kept.pairs)
            setattr(table, _KEPT, kept)
    return kept.pairs
