"""The arithmetic of the layers, apart from their parameters and their choice of sites."""

import torch
from torch import Tensor

from gridkit.native import arguments, memory
from gridkit.sparse import _checks
from gridkit.sparse._ops.conv import sparse_conv
from gridkit.sparse._ops.pool import sparse_pool_max, sparse_pool_sum
from gridkit.sparse._ops.segments import reduce_rows, take_rows
from gridkit.sparse._sites import Link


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
    """Checked, and in autocast's dtype. `shape` is the one that the weight should have."""
    # Every layer comes here at every step, so the checks that word an error are called only then.
    if features.dim() != 2 or features.shape[1] != shape[1] * groups:
        arguments.shaped(name, "features", features, "N", shape[1] * groups)
    # The parameters are checked too, as checkpoint loaders assign to them.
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
    if _checks.autocasting(features):
        dtype = torch.get_autocast_dtype(device.type)
        features, weight = _cast(features, dtype), _cast(weight, dtype)
        bias = None if bias is None else _cast(bias, dtype)
    _checks.same_dtype(name, "features", features, "the weight", weight)
    if bias is not None:
        _checks.same_dtype(name, "features", features, "the bias", bias)
    return features, weight, bias


def convolve(link: Link, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From the fine side to the coarse one."""
    # With a mirror, the map is its own inverse, and the operator need not be given it twice.
    tables = (*link.down, None, None) if link.mirror else link.downwards(features)
    out: Tensor = sparse_conv(features, weight, bias, *tables, link.mirror or None)
    return out


def convolve_back(link: Link, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = sparse_conv(features, weight, bias, *link.up(), *link.down, None)
    return out


def _sum_or_mean(features: Tensor, tables: tuple[Tensor | None, ...], how: str) -> Tensor:
    values = features.to(memory.wide(features.dtype)) if how == "mean" else features
    out: Tensor = sparse_pool_sum(values, *tables)
    if how == "mean":
        counts: Tensor = sparse_pool_sum(values.new_ones(values.shape[0], 1), *tables)
        out = out / counts.clamp(min=1)
    return out.to(features.dtype)


def pool(link: Link, features: Tensor, how: str) -> Tensor:
    """The "max", "sum" or "mean" of each window."""
    tables = link.downwards(features)
    if how == "max":
        largest: Tensor = sparse_pool_max(features, *tables)[0]
        return largest
    return _sum_or_mean(features, tables, how)


def pool_back(link: Link, features: Tensor, how: str = "sum") -> Tensor:
    """Each fine site gets the "sum" or the "mean" of the windows that it is in."""
    return _sum_or_mean(features, (*link.up(), *link.down), how)


def standardize(
    features: Tensor, items: Tensor, count: int, eps: float, group_size: int = 1
) -> Tensor:
    """To mean 0 and variance 1 in each group of channels, over the rows of each item."""

    def mean(values: Tensor) -> Tensor:
        means = reduce_rows(values, items, count, "mean")
        if group_size == 1:
            return means
        groups = means.view(means.shape[0], means.shape[1] // group_size, group_size)
        # In float64, the mean of equal values is exact.
        return groups.double().mean(2, keepdim=True).to(means.dtype).expand_as(groups).flatten(1)

    centred = features - take_rows(mean(features), items)
    return centred * take_rows((mean(centred * centred) + eps).rsqrt(), items)
