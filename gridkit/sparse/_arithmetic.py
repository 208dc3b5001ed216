"""Lines up the two operands of `+`, `-`, `*` and `/`, so that torch can work on their rows."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gridkit.native import arguments
from gridkit.sparse import _checks
from gridkit.sparse._sites import Batch, Sites

NUMBERS = (int, float, np.integer, np.floating, torch.SymInt, torch.SymFloat)


def declined(where: str, other: object) -> Any:
    """Lets Python ask the other operand, unless that is an array, whose error would be obscure."""
    if isinstance(other, np.ndarray):
        arguments.tensor(where, "the other operand", other)
    return NotImplemented


def check_plain(where: str, features: Tensor, other: Tensor) -> None:
    """That a plain tensor broadcasts to the features, and leaves their dtype and device alone."""
    arguments.tensor(where, "the other operand", other)
    if other.is_complex():
        raise TypeError(f"{where}: expected real numbers, found {other.dtype}.")
    if other.dim() > 0 or not other.is_cpu:
        arguments.same_device(where, features=features, tensor=other)
    if other.dim() == 0:
        return
    if other.is_floating_point() and not _checks.autocasting(features):
        _checks.same_dtype(where, "the features", features, "the tensor", other)
    rows, channels = features.shape
    fits = other.dim() <= 2 and other.shape[-1] in (1, channels)
    # While tracing, the numbers of rows may be unknown, and are left to torch.
    if fits and other.dim() == 2 and not torch.compiler.is_compiling():
        fits = other.shape[0] in (1, rows)
    if not fits:
        raise ValueError(
            f"{where}: expected a tensor that broadcasts to the features [{rows}, {channels}], "
            f"found {list(other.shape)}.\nFor a value at each site, pass t[:, None]. For a row for "
            "each cloud, pass t.float()[x.coords[:, 0]].to(x.dtype)."
        )


def union(one: Sites, other: Sites) -> tuple[Sites, Tensor, Tensor]:
    """The sites of one and then the other's new ones, and where the rows of each are in them."""
    coords, rows, _ = torch.ops.gridkit.sparse_distinct(torch.cat([one.coords, other.coords]))
    own_rows, other_rows = rows.split([one.coords.shape[0], other.coords.shape[0]])
    batch = one.batch
    shape = one.shape if one.shape == other.shape else None
    # If the other adds no site, the result keeps the first one's sites and their cached maps.
    if not torch.compiler.is_compiling() and len(coords) == len(one.coords):
        fits = other.batch is batch or other.batch.size <= batch.size
        if fits and shape == one.shape:
            return one, own_rows, other_rows
    if other.batch is not batch:
        batch = Batch(coords, cast(int, torch.sym_max(batch.size, other.batch.size)))
    return Sites(coords, one.stride, shape, batch), own_rows, other_rows


def spread(features: Tensor, rows: Tensor, sites: Sites) -> Tensor:
    """The features at these distinct rows of the sites, and zeros at the others."""
    zeros = features.new_zeros(sites.coords.shape[0], features.shape[1])
    return zeros.index_add_(0, rows, features)
