"""The operators that check coordinates. Inside, coordinates are a list of int64 columns."""

from collections.abc import Sequence

import onnx_ir as ir

from gridkit.sparse._onnx import search
from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import (
    BOOL,
    INT32,
    INT64,
    Array,
    Size,
    all_of,
    arange,
    argsort,
    checked,
    concat,
    constant,
    count_up_to,
    full,
    shared,
    size,
)
from gridkit.sparse._ops.sites import COORDINATE_LIMIT, RANGE

Columns = Sequence[Array]


def with_inputs_checked(items: Array, graph: ir.Graph | None) -> Array:
    """Inputs that share a free size must agree in it. No runtime checks that by itself."""
    sizes: dict[str, list[Array]] = {}
    for given in graph.inputs if graph is not None else ():
        for axis, side in enumerate(given.shape or ()):
            if isinstance(side, ir.SymbolicDim):
                sizes.setdefault(str(side), []).append(Array(given).size(axis))
    agree = [first.equals(other) for first, *others in sizes.values() for other in others]
    message = "the model expected one number of rows in its inputs, as it was exported"
    return checked(items, all_of(agree), message) if agree else items


@shared
def columns_of(coords: Array) -> Columns:
    lines = coords.to(INT64).transpose()
    items, *axes = (lines.take(axis) for axis in range(coords.shape[1]))
    return [with_inputs_checked(items, coords.value.graph), *axes]


def _lines(columns: Columns) -> Array:
    return concat([column.unsqueeze(0) for column in columns])


def coords_of(columns: Columns) -> Array:
    return _lines(columns).to(INT32).transpose()


def in_range(axes: Columns) -> Array:
    return all_of([axis.within(-COORDINATE_LIMIT, COORDINATE_LIMIT) for axis in axes])


def in_shape(axes: Columns, shape: Sequence[Size]) -> Array:
    sides = zip(axes, shape, strict=True)
    return all_of([(axis >= 0) & (axis < size(side)) for axis, side in sides])


def checked_items(where: str, items: Array, clouds: Size | None) -> Array:
    if clouds is None:
        is_right, end = items.within(0, COORDINATE_LIMIT), "2^30"
    else:
        is_right, end = in_shape([items], [clouds]), "below the batch_size"
    return checked(items, is_right, f"{where} expected batch indices from 0 to {end}")


@translates("sparse_checked")
def _checked(
    coords: Array, shape: Sequence[Size] | None, batch_size: Size | None, distinct: bool
) -> Array:
    items, *axes = columns_of(coords)
    items = checked_items("SparseTensor", items, batch_size)
    if shape is None:
        items = checked(items, in_range(axes), f"SparseTensor expected coordinates {RANGE}")
    else:
        items = checked(items, in_shape(axes, shape), "SparseTensor expected sites in its shape")
    if distinct:
        is_first = search.first_equal(search.keys_of([items, *axes])).equals(arange(items.size()))
        items = checked(items, is_first, "SparseTensor expected distinct sites, found a repeat")
    return coords_of([items, *axes])


@translates("sparse_unchanged")
def _unchanged(coords: Array, before: Array) -> Array:
    """The exporter drops the assertion that reads this, so it is decided here."""
    if coords.origin() is not before.origin():
        raise NotImplementedError(
            "gridkit.sparse: expected the coordinates that a tensor's maps were built for, found "
            "them changed in place, which cannot be exported to ONNX.\n"
            "Make a new SparseTensor from the changed coordinates."
        )
    return constant(True, BOOL)


@translates("sparse_dense_index")
def _dense_index(coords: Array, origin: Sequence[Size], shape: Sequence[Size]) -> Array:
    items, *axes = columns_of(coords)
    axes = [axis - size(start) for axis, start in zip(axes, origin, strict=True)]
    items = checked(items, in_shape(axes, shape), "dense expected sites in its shape")
    return _lines([items, *axes])


@translates("sparse_sorted")
def _sorted(coords: Array) -> Array:
    *majors, minor = search.words_of(columns_of(coords))
    order = argsort(minor)
    for major in reversed(majors):
        order = order[argsort(major[order])]
    return coords.take(order)


@translates("sparse_batch")
def _batch(coords: Array) -> Array:
    return full([count_up_to(columns_of(coords)[0]), 0], 0, INT32)
