"""The arithmetic of the layers, apart from their parameters and their choice of sites."""

from typing import cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from gridkit.native import arguments, memory
from gridkit.sparse import _checks
from gridkit.sparse._link import Link
from gridkit.sparse._ops import tiles
from gridkit.sparse._ops.conv import sparse_conv, sparse_conv_with_tail
from gridkit.sparse._ops.pool import sparse_pool_max, sparse_pool_sum
from gridkit.sparse._tail import Tail


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast does, which leaves float64 alone."""
    return tensor if tensor.dtype in (dtype, torch.float64) else tensor.to(dtype=dtype)


def operands(
    name: str,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int, int],
    groups: int = 1,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checked, and in autocast's dtype but for a float32 weight. That should have this `shape`."""
    # Every layer comes here at every step, so the checks that word an error are called only then.
    found = features.shape
    if len(found) != 2 or found[1] != shape[1] * groups:
        arguments.shaped(name, "features", features, "N", shape[1] * groups)
    # The parameters are checked too, as checkpoint loaders assign to them.
    if type(weight) is not Parameter or forward_ad._current_level >= 0:
        arguments.tensor(name, "the weight", weight)
    if weight.shape != shape:
        arguments.shaped(name, "a weight", weight, *shape)
    if bias is not None:
        arguments.tensor(name, "the bias", bias)
        if bias.shape != shape[2:]:
            arguments.shaped(name, "a bias", bias, shape[2])
    device = features.device
    if weight.device != device or (bias is not None and bias.device != device):
        arguments.same_device(name, features=features, weight=weight, bias=bias)
    is_master = False
    if torch._C._is_any_autocast_enabled() and _checks.autocasting(features):
        dtype = torch.get_autocast_dtype(device.type)
        features = features if features.dtype == dtype else _cast(features, dtype)
        bias = None if bias is None else _cast(bias, dtype)
        is_master = weight.dtype == torch.float32 and features.itemsize == 2
        weight = weight if is_master else _cast(weight, dtype)
    if weight.dtype != features.dtype and not is_master:
        _checks.same_dtype(name, "features", features, "the weight", weight)
    if bias is not None and bias.dtype != features.dtype:
        _checks.same_dtype(name, "features", features, "the bias", bias)
    return features, weight, bias


def convolve(
    link: Link,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tail: Tail | None = None,
    upwards: bool = False,
) -> Tensor:
    """From the fine side to the coarse one, or `upwards`. The tail is applied to the result."""
    master = None
    if weight.dtype != features.dtype:
        master, weight = weight, weight.detach().to(features.dtype)
    sort_from = tiles.sort_from(weight.shape, features.itemsize) if features.is_cuda else 0
    if (
        tail
        and not (tail.norm is not None and tail.norm.training)
        and (folded := tail.folded(features, weight, bias, master))
    ):
        table, order = link.map(upwards, sort_from)
        return cast(Tensor, sparse_conv_with_tail(features, weight, bias, table, order, *folded))
    if link.mirror and not upwards:  # The operator need not be given the same map twice.
        table, order = link.map(False, sort_from)
        out = sparse_conv(features, weight, bias, table, order, None, None, link.mirror, master)
    else:
        tables = link.both_ways(features, upwards, sort_from)
        out = sparse_conv(features, weight, bias, *tables, None, master)
    return cast(Tensor, out) if tail is None else tail.applied(out)


def convolve_back(
    link: Link, features: Tensor, weight: Tensor, bias: Tensor | None, tail: Tail | None = None
) -> Tensor:
    return convolve(link, features, weight, bias, tail, upwards=True)


def _sum_or_mean(features: Tensor, tables: tuple[Tensor | None, ...], how: str) -> Tensor:
    values = features.to(memory.wide(features.dtype)) if how == "mean" else features
    out: Tensor = sparse_pool_sum(values, *tables)
    if how == "mean":
        counts: Tensor = sparse_pool_sum(values.new_ones(values.shape[0], 1), *tables)
        out = out / counts.clamp(min=1)
    return out.to(features.dtype)


def pool(link: Link, features: Tensor, how: str) -> Tensor:
    """The "max", "sum" or "mean" of each window."""
    tables = link.both_ways(features)
    if how == "max":
        largest: Tensor = sparse_pool_max(features, *tables)[0]
        return largest
    return _sum_or_mean(features, tables, how)


def pool_back(link: Link, features: Tensor, how: str = "sum") -> Tensor:
    """Each fine site gets the "sum" or the "mean" of the windows that it is in."""
    return _sum_or_mean(features, link.both_ways(features, upwards=True), how)
