"""Joins several tensors: on the rows that they share, or on the union of their sites."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gridkit.compat._minkowski.layers import MinkowskiModuleBase
from gridkit.compat._minkowski.rows import Rows, check_rows
from gridkit.compat._minkowski.tensor import SparseTensor, on_key
from gridkit.native import arguments
from gridkit.sparse import engine


def _listed(where: str, given: Sequence[Any], kind: type[Rows]) -> Sequence[Any]:
    """Tensors of one manager on one device, which came as arguments or in one list."""
    tensors = given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given
    if not tensors:
        check_rows(where, None, kind)  # Raises, and says what was expected.
    for x in tensors:
        check_rows(where, x, kind)
        tensors[0]._check_manager(where, x)
    for x in tensors[1:]:
        arguments.same_device(where, one=tensors[0].F, another=x.F)
    return tensors


def _on_one_key(where: str, given: Sequence[Any]) -> tuple[Rows, list[Tensor]]:
    """The first tensor, and the features of all."""
    tensors = _listed(where, given, Rows)
    for x in tensors:
        tensors[0]._check_key(where, x)
    return tensors[0], [x.F for x in tensors]


def cat(*tensors: Any) -> Any:
    """Joins the channels of tensors with one key."""
    first, features = _on_one_key("cat", tensors)
    return first._with(torch.cat(features, 1))


def _sum(*tensors: Any) -> Any:
    first, features = _on_one_key("sum", tensors)
    return first._with(functools.reduce(torch.add, features))


def mean(*tensors: Any) -> Any:
    first, features = _on_one_key("mean", tensors)
    return first._with(torch.stack(torch.broadcast_tensors(*features)).mean(0))


def var(*tensors: Any) -> Any:
    """The biased variance across the tensors."""
    first, features = _on_one_key("var", tensors)
    stacked = torch.stack(torch.broadcast_tensors(*features))
    # Not torch.var, which warns for a tensor with no rows.
    return first._with((stacked - stacked.mean(0)).square().mean(0))


class MinkowskiStackCat(nn.Sequential):
    def forward(self, input: Rows) -> Any:
        return cat([layer(input) for layer in self])


class MinkowskiStackSum(nn.Sequential):
    def forward(self, input: Rows) -> Any:
        return _sum([layer(input) for layer in self])


class MinkowskiStackMean(nn.Sequential):
    def forward(self, input: Rows) -> Any:
        return mean([layer(input) for layer in self])


class MinkowskiStackVar(nn.Sequential):
    def forward(self, input: Rows) -> Any:
        return var([layer(input) for layer in self])


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum on the union of the sites, at the finest of the strides."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        tensors = _listed("MinkowskiUnion", inputs, SparseTensor)
        first = tensors[0]
        for x in tensors:
            arguments.floats("MinkowskiUnion", "features", x.F, "N", first.shape[1])
        manager = first._manager
        key, rows = manager._union([x._key for x in tensors], first.device)
        features = torch.cat([x.F for x in tensors])
        summed = engine.reduce_rows(features, rows, manager.size(key), "sum")
        return on_key(summed, key, manager)
