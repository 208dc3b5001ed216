"""spconv's plain functions."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gridkit.compat._spconv.tensor import SparseConvTensor, check_tensor, whole
from gridkit.native import arguments
from gridkit.sparse import engine

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    axes = zip(whole(input_size), kernel_size, stride, padding, dilation, strict=True)
    return [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes]


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """As in spconv, the dilation does not count."""
    axes = zip(whole(input_size), kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * step - 2 * pad + k + more for n, k, step, pad, more in axes]


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sizes) -> Tensor:
    """Zeros of that shape, with `updates` at the places that the last axis of `indices` gives."""
    axes = indices.shape[-1]
    places = indices.reshape(-1, axes).long()
    values = updates.reshape(places.shape[0], *shape[axes:])
    return updates.new_zeros(list(shape)).index_put_(places.unbind(1), values)


def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the sites, which are sorted."""
    _check_addable(tensors)
    coords, rows, _ = engine.distinct(
        torch.cat([x._checked_level().indices.int() for x in tensors])
    )
    count = coords.shape[0]
    sums = engine.reduce_rows(torch.cat([x.features for x in tensors]), rows, count, "sum")
    order = engine.row_order(coords)
    whole = [x for x in tensors if engine.is_known(x.indices.shape[0] == count)]
    out = (whole or tensors)[0].replace_feature(sums.index_select(0, order))
    out.indices = coords[order]
    if not whole:  # The keys hold only if no other tensor has added a site.
        out.indice_dict = {}
    return out


def _check_addable(tensors: Sequence[SparseConvTensor]) -> None:
    if not tensors:
        raise ValueError("sparse_add: expected at least one tensor, found none.")
    for x in tensors:
        check_tensor("sparse_add", x)
        arguments.floats("sparse_add", "features", x.features, "N", "C")
        arguments.same_device("sparse_add", one=tensors[0].features, another=x.features)
    sizes = [(x.batch_size, *whole(x.spatial_shape), x.features.shape[1]) for x in tensors]
    pairs = (pair for size in sizes for pair in itertools.zip_longest(size, sizes[0]))
    if not all(arguments.holds(one == other) for one, other in pairs):
        raise ValueError(
            f"sparse_add: expected one batch_size, spatial_shape and number of channels, found "
            f"{sizes}.\nMake the tensors with the same sizes."
        )
