"""Convolution and pooling through a map. Only the pairs of rows that exist are worked on."""

from typing import NamedTuple

from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import (
    INT32,
    INT64,
    Array,
    arange,
    concat,
    full,
    joined,
    op,
    shared,
)
from gridkit.sparse._onnx.lists import Lists, largest, total
from gridkit.sparse._onnx.maps import by_rows, centre_of, entries_of
from gridkit.sparse._onnx.reductions import affine
from gridkit.sparse._ops.sites import Integers


class _Pairs(NamedTuple):
    sources: Array  # The input rows, offset by offset.
    bounds: Array  # Where each offset's begin, and where the last one's end.
    lists: Lists  # Of each output row's pairs.


@shared
def _pairs(table: Array, order: Array, left_out: int | None) -> _Pairs:
    offsets, table = table.shape[0], by_rows(table, order)
    if left_out is not None:
        none = full([1, table.size(1)], -1, INT32)
        table = concat([table.between(0, left_out), none, table.between(left_out + 1, offsets)])
    numbers, targets, sources = entries_of(table)
    so_far = (table >= 0).to(INT32).cumsum()
    ranks = so_far.reshape(-1)[numbers * table.size(1) + targets].to(INT64) - 1
    pairs = arange(sources.size())
    counts = full([offsets + 1], 0).put(numbers, full([sources.size()], 1), "add")
    lists = Lists(pairs, targets, ranks, so_far.take(offsets - 1).to(INT64))
    return _Pairs(sources, counts.cumsum(exclusive=True), lists)


def _product(rows: Array, weight: Array, groups: int, group_in: int, channels: int) -> Array:
    """With one offset's weight `[Cin / groups, Cout]`."""
    if groups == 1:
        return rows @ weight
    if group_in == 1 and groups == channels:
        return rows * weight
    # With one more row, as ONNX Runtime 1.23 and older crash on these steps if there is none.
    padded = concat([rows, full([1, groups * group_in], 0, rows.dtype)])
    grouped = padded.reshape(-1, groups, group_in).transpose(1, 0, 2)
    products = grouped @ weight.reshape(group_in, groups, -1).transpose(1, 0, 2)
    return products.transpose(1, 0, 2).reshape(-1, channels).between(0, -1)


@translates("sparse_conv")
def _convolve(
    features: Array,
    weight: Array,
    bias: Array | None,
    table: Array,
    order: Array,
    back_table: Array | None = None,
    back_order: Array | None = None,
    mirror: Integers | None = None,
    master: Array | None = None,
) -> Array:
    offsets, group_in, channels = weight.shape
    sizes = features.shape[1] // group_in, group_in, channels
    values, weights = features.widened(), weight.widened()
    centre = centre_of(mirror)  # Its rows need no gathering.
    pairs = _pairs(table, order, centre)

    def at_offset(number: Array) -> Array:
        sources = pairs.sources.between(pairs.bounds[number], pairs.bounds[number + 1])
        return _product(values.take(sources), weights.take(number.reshape()), *sizes)

    products = joined(offsets, at_offset, full([0, channels], 0, values.dtype))
    out = pairs.lists.reduce(products, total)
    if centre is not None:
        out = out + _product(values, weights.take(centre), *sizes)
    return (out if bias is None else out + bias.widened()).to(features.dtype)


@translates("sparse_conv_with_tail")
def _convolve_with_tail(
    features: Array,
    weight: Array,
    bias: Array | None,
    table: Array,
    order: Array,
    mean: Array | None,
    variance: Array | None,
    gain: Array | None,
    shift: Array | None,
    residual: Array | None,
    eps: float,
    relu: bool,
) -> Array:
    out = _convolve(features, weight, bias, table, order).widened()
    if mean is not None and variance is not None:
        out = affine((out - mean.widened()) / op("Sqrt", variance.widened().plus(eps)), gain, shift)
    out = out if residual is None else out + residual.widened()
    return (op("Relu", out) if relu else out).to(features.dtype)


@translates("sparse_pool_sum")
def _pool_sum(features: Array, table: Array, order: Array, *for_the_gradient: object) -> Array:
    pairs = _pairs(table, order, None)
    return pairs.lists.reduce(features.widened(), total, pairs.sources).to(features.dtype)


@translates("sparse_pool_max")
def _pool_max(
    features: Array, table: Array, order: Array, *for_the_gradient: object
) -> tuple[Array, None]:
    pairs = _pairs(table, order, None)
    return pairs.lists.reduce(features.widened(), largest, pairs.sources).to(features.dtype), None
