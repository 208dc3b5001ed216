"""Takes a sparse tensor apart for torch's pytree functions, and so for torch.export."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.sparse._sites import Batch, Sites
from gridkit.sparse._tensor import SparseTensor, assemble

_KEYS = "features", "coords", "_first_coords"


class _Context(list[Any]):
    """Compares and is saved as a plain list. It also remembers the levels, with their maps."""

    sites: Sites
    earlier: tuple[Sites, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _shown(sites: Sites) -> Tensor:
    """Outside a trace, whoever holds a leaf may change it."""
    is_real = type(sites.coords) is Tensor and not torch.compiler.is_compiling()
    return sites.hand_out() if is_real else sites.coords


def _flatten(x: SparseTensor) -> tuple[list[Tensor], list[Any]]:
    sites = x._sites
    sites.follow_changes()
    leaves, batch = [x.features, _shown(sites)], sites.batch
    # A later level may have lost its last clouds, and only the first still tells their number.
    if batch.given is None and batch.coords is not sites.coords:
        leaves.append(batch.coords)
    context = [list(x.stride), None if x.shape is None else list(x.shape), batch.given]
    if torch.compiler.is_compiling():
        return leaves, context
    remembering = _Context(context)
    remembering.sites, remembering.earlier = sites, x._earlier
    return leaves, remembering


def _flatten_with_keys(x: SparseTensor) -> tuple[list[tuple[Any, Tensor]], list[Any]]:
    leaves, context = _flatten(x)
    return list(zip(map(pytree.GetAttrKey, _KEYS), leaves, strict=False)), context


def _unflatten(leaves: Any, context: list[Any]) -> SparseTensor:
    features, coords, *first = leaves
    if isinstance(context, _Context) and coords is _shown(context.sites):
        return assemble(features, context.sites, context.earlier)
    stride, shape, batch_size = context
    batch = Batch(first[0] if first else coords, batch_size)
    shape = None if shape is None else tuple(shape)
    sites = Sites(coords, tuple(stride), shape, batch)
    _shown(sites)  # The caller still has them.
    return assemble(features, sites, ())


pytree.register_pytree_node(
    SparseTensor,
    _flatten,
    _unflatten,
    serialized_type_name="gridkit.sparse.SparseTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
