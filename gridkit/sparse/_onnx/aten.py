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
)

aten = torch.ops.aten


def _has_integers(tensor: ir.Value, *_: Any, **__: Any) -> bool:
    return tensor.dtype is not None and tensor.dtype.is_integer()


def _in_a_common_dtype(values: Array) -> Array:
    """One for which ONNX Runtime has every kernel, and which holds the same values."""
    return values.widened() if values.dtype.is_floating_point() else values.to(INT64)


@supplies(aten.any.default)
def _any(values: Array) -> Array:
    """torch's is true of an empty tensor."""
    return values.to(BOOL).reshape(-1).nonzero().size().reshape() > 0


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
