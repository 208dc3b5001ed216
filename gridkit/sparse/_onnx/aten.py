"""torch's own operators that sparse models use, where its translation is missing or wrong."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from gridkit.sparse._onnx.exporter import as_written, supplies
from gridkit.sparse._onnx.graph import (
    BOOL,
    INT32,
    INT64,
    Array,
    arange,
    argsort,
    concat,
    constant,
    op,
    several,
    where,
)

aten = torch.ops.aten


def _has_integers(tensor: ir.Value, *_: Any, **__: Any) -> bool:
    return tensor.dtype is not None and tensor.dtype.is_integer()


def _in_a_common_dtype(values: Array) -> Array:
    """One for which ONNX Runtime has every kernel, and which holds the same values."""
    return values.widened() if values.dtype.is_floating_point() else values.to(INT64)


Axes = int | Sequence[int] | None


def _listed(dim: Axes, values: Array) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(len(values.shape))
    return [axis % len(values.shape) for axis in axes]


def _has_a_free_size(tensor: ir.Value, *_: Any, **__: Any) -> bool:
    return tensor.shape is not None and tensor.shape.is_dynamic()


@supplies(aten.any.default, aten.any.dim, aten.any.dims, where=_has_a_free_size)
def _any(values: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    """torch's is true of an empty tensor."""
    return op("ReduceSum", values.to(BOOL).to(INT32), _listed(dim, values), keepdims=keepdim) > 0


@supplies(aten.mean.default, aten.mean.dim, where=_has_a_free_size)
def _mean(values: Array, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Array:
    """torch's is 0 for an empty tensor, in place of NaN."""
    axes = _listed(dim, values)
    terms = values if dtype in (None, -1) else values.to(dtype)
    sums = op("ReduceSum", terms.widened(), axes, keepdims=keepdim)
    count = op("ReduceProd", concat([values.size(axis) for axis in axes]), keepdims=0)
    return (sums / count.to(sums.dtype)).to(terms.dtype)


@supplies(aten.scatter_reduce.two, where=lambda *args, **_: args[4] == "mean")
def _scatter_mean(
    tensor: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool = True
) -> Array:
    """torch's keeps the last value."""

    def added(start: Array, terms: Array) -> Array:
        return op("ScatterElements", start, index, terms, axis=dim, reduction="add")

    def filled(like: Array, value: int) -> Array:
        return op("Expand", constant(value, before.dtype), op("Shape", like, dtype=INT64))

    before = _in_a_common_dtype(tensor)
    terms = op("Slice", src.to(before.dtype), [0] * len(src.shape), op("Shape", index))
    sums = added(before if include_self else filled(tensor, 0), terms)
    counts = added(filled(tensor, int(include_self)), filled(index, 1))
    divisor = counts.at_least(1)
    means = sums // divisor if _has_integers(tensor.value) else sums / divisor
    return where(counts > 0, means, before).to(tensor.dtype)


@supplies(
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    where=lambda tensor, _, rounding_mode=None: bool(rounding_mode) and _has_integers(tensor),
)
def _divide(values: Array, divisor: Array | int, rounding_mode: str) -> Array:
    """torch's divides in float32, which is wrong from 2^24 on."""
    divisor = constant(divisor, values.dtype).to(values.dtype)
    return values // divisor if rounding_mode == "floor" else values / divisor


def _adds_a_tiny_number(tensor: Any, other: Any, alpha: float = 1) -> bool:
    is_tiny = isinstance(number := as_written(other), float) and 0 < abs(number) <= 1e-8
    return is_tiny and alpha == 1 and isinstance(tensor, ir.Value) and bool(tensor.shape)


@supplies(aten.add.Tensor, where=_adds_a_tiny_number)
def _add(values: Array, other: Array | float, alpha: float = 1) -> Array:
    return values.plus(as_written(other.value) if isinstance(other, Array) else other)


@supplies(aten.sub.Tensor, where=_adds_a_tiny_number)
def _subtract(values: Array, other: Array | float, alpha: float = 1) -> Array:
    return values.plus(-(as_written(other.value) if isinstance(other, Array) else other))


def _adds_to_rows(_: Any, indices: Sequence[Any], __: Any, accumulate: bool = False) -> bool:
    """As `index_add` does along the first axis."""
    return accumulate and all(index is not None and index.dtype != BOOL for index in indices)


@supplies(aten.index_put.default, where=_adds_to_rows)
def _add_at(tensor: Array, indices: Sequence[Array], values: Array, accumulate: bool) -> Array:
    """torch's is a ScatterND, whose threads lose terms where an index repeats."""
    flat = _in_a_common_dtype(tensor).reshape(-1)
    rows, count = constant(0), constant([1])  # As if the indexed axes were one.
    for axis, index in enumerate(indices):
        side = tensor.size(axis)
        rows, count = rows * side.reshape() + arange(side).take(index), count * side
    shape = concat([count, op("Shape", tensor, start=len(indices), dtype=INT64)])
    places = op("Reshape", arange(flat.size()), shape, allowzero=1).take(rows)
    terms = op("Expand", values, op("Shape", places))
    sums = flat.put(places.reshape(-1), terms.reshape(-1), "add")
    return sums.shaped_like(tensor).to(tensor.dtype)


@supplies(aten._unique2.default, where=_has_integers)
def _unique(
    values: Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Array, Array | None, Array | None]:
    """ONNX Runtime has none for int32."""
    distinct, _, inverse, counts = several("Unique", [values.to(INT64)], [INT64] * 4)
    wanted = (
        inverse.shaped_like(values) if return_inverse else None,
        counts if return_counts else None,
    )
    return distinct.to(values.dtype), *wanted


@supplies(aten.unique_dim.default, where=_has_integers)
def _unique_along(
    values: Array, dim: int, sorted: bool = True, *_: bool, **__: bool
) -> tuple[Array, Array, Array]:
    distinct, _first, inverse, counts = several("Unique", [values.to(INT64)], [INT64] * 4, axis=dim)
    return distinct.to(values.dtype), inverse, counts


@supplies(aten.sort.stable)
def _sort(
    values: Array, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[Array, Array]:
    axis = dim % len(values.shape)
    order = argsort(_in_a_common_dtype(values), axis, descending)
    return op("GatherElements", values, order, axis=axis), order


@supplies(aten.searchsorted.Tensor)
def _search_sorted(
    ordered: Array,
    values: Array,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    """Both are sorted together, and each value counts those of `ordered` that come before it."""
    if len(ordered.shape) != 1 or sorter is not None or ordered.dtype != values.dtype:
        raise NotImplementedError(
            "searchsorted: expected one sorted vector of the values' dtype and no sorter, for an "
            f"export to ONNX, found {ordered.dtype} {list(ordered.shape)} and {values.dtype}."
        )
    wanted, is_right = values.reshape(-1), right or side == "right"
    both = concat([ordered, wanted] if is_right else [wanted, ordered])
    order = argsort(_in_a_common_dtype(both))
    is_ordered = order < ordered.size() if is_right else order >= wanted.size()
    counts = order.put(order, is_ordered.to(INT64).cumsum())
    first = ordered.size() if is_right else constant([0])
    places = counts.between(first, first + wanted.size()).to(INT32 if out_int32 else INT64)
    return places.shaped_like(values)
