"""The operators that reduce rows into other rows: sums, normalisations and votes."""

import numpy as np

from gridkit.sparse._onnx import search
from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Array,
    Size,
    arange,
    checked,
    concat,
    count_up_to,
    full,
    op,
    size,
    where,
)
from gridkit.sparse._onnx.lists import Lists, largest, total


def _long_sums(lists: Lists, values: Array) -> Array:
    """In float64, as a list may have millions of rows."""
    return lists.reduce(values.to(DOUBLE), total)


def _long_means(lists: Lists, values: Array) -> Array:
    return _long_sums(lists, values) / lists.lengths.at_least(1).to(DOUBLE).unsqueeze(1)


def _narrowed(sums: Array, values: Array, narrows: bool) -> Array:
    return sums.to(values.dtype if narrows or values.dtype == DOUBLE else FLOAT)


def _gathered(values: Array, sources: Array, weights: Array | None, each: int) -> Array:
    """The weighted sum of every `each` sources. One that is out of range is skipped."""
    exists = (sources >= 0) & (sources < values.size())
    padded = concat([values, full([1, values.size(1)], 0, values.dtype)])
    terms = padded.take(where(exists, sources, -1))
    if weights is None and each == 1:
        return terms
    factors = exists.to(values.dtype) if weights is None else where(exists, weights, 0)
    count, channels = sources.size() / each, values.size(1)
    sums = factors.reshape(count, 1, each) @ terms.reshape(count, each, channels)
    return sums.reshape(count, channels)


@translates("sparse_sum_rows")
def _sum(
    values: Array,
    source: Array | None,
    target: Array | None,
    weights: Array | None,
    count: Size,
    each: int = 1,
    narrows: bool = False,
) -> Array:
    terms, count = values.widened(), size(count)
    if target is None:
        source = arange(count * each) if source is None else source.to(INT64)
        return _narrowed(_gathered(terms, source, weights, each), values, narrows)
    if source is not None or weights is not None or each > 1:
        source = arange(target.size()) / each if source is None else source.to(INT64)
        terms = _gathered(terms, source, weights, 1)
    terms = _long_sums(Lists.by_target(target.to(INT64), count), terms)
    return _narrowed(terms, values, narrows)


@translates("sparse_mean_rows")
def _mean(values: Array, target: Array, count: Size, narrows: bool = False) -> tuple[Array, None]:
    lists = Lists.by_target(target.to(INT64), size(count))
    return _narrowed(_long_means(lists, values), values, narrows), None


@translates("sparse_max_rows")
def _max(values: Array, target: Array, count: Size) -> tuple[Array, None]:
    lists = Lists.by_target(target.to(INT64), size(count))
    return lists.reduce(values.widened(), largest).to(values.dtype), None


@translates("sparse_total")
def _total(values: Array) -> Array:
    return values.to(DOUBLE).sum(0).to(values.dtype)


def affine(values: Array, weight: Array | None, bias: Array | None) -> Array:
    values = values if weight is None else values * weight.to(values.dtype)
    return values if bias is None else values + bias.to(values.dtype)


@translates("sparse_cloud_norm")
def _cloud_norm(
    features: Array,
    items: Array | None,
    weight: Array | None,
    bias: Array | None,
    clouds: Size,
    group: int,
    eps: float,
) -> tuple[Array, None, None, None]:
    values, channels, last = features.widened(), features.shape[1], size(clouds)
    items = full([features.size()], 0) if items is None else items.to(INT64)
    items = where((items >= 0) & (items < last), items, last)  # The others make one more cloud.
    lists = Lists.by_target(items, last + 1)

    def means(rows: Array) -> Array:
        """`[clouds + 1, C]`: that of each channel's group."""
        groups = _long_means(lists, rows).reshape(-1, channels // group, group).sum(2) / group
        return op("Gather", groups, np.arange(channels) // group, axis=1).to(values.dtype)

    centred = values - means(values).take(items)
    out = centred / op("Sqrt", means(centred * centred).plus(eps)).take(items)
    return affine(out, weight, bias).to(features.dtype), None, None, None


@translates("sparse_vote")
def _vote(labels: Array, rows: Array, ignore_index: Size) -> Array:
    values, rows, ignored = labels.to(INT64), rows.to(INT64), size(ignore_index)
    voxels = count_up_to(rows)
    voters = (~values.equals(ignored) & (rows >= 0)).nonzero()
    values, rows = values[voters], rows[voters]
    # The first point with each pair of a voxel and a label gets all of that pair's votes.
    firsts = search.first_equal(search.hashed([values, rows]))
    votes = full([rows.size()], 0, INT32).put(firsts, full([rows.size()], 1, INT32), "add")
    most = full([voxels], 0, INT32).put(rows, votes, "max")
    best = votes.equals(most[rows]).nonzero()
    smallest = full([voxels], 2**63 - 1).put(rows[best], values[best], "min")
    out = where(most > 0, smallest, ignored)
    message = "voxel_labels expected an ignore_index that the labels' dtype can hold"
    return checked(out, out.to(labels.dtype).to(INT64).equals(out), message).to(labels.dtype)
