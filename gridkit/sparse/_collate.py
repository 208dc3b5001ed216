"""Batches of clouds for a DataLoader."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils import collate as torch_collate

from gridkit.sparse._tensor import SparseTensor, on_new_sites


def _kind(x: SparseTensor) -> tuple[object, ...]:
    """What the samples of one batch must have in common."""
    return x.features.shape[1], x.dtype, x.device, x.stride, x.shape


def _describe(x: SparseTensor) -> str:
    channels, dtype, device, stride, shape = _kind(x)
    return f"{channels} channels in {dtype} on {device}, stride {stride}, shape {shape}"


def _join_sparse(clouds: Sequence[SparseTensor], **_: object) -> SparseTensor:
    coords, items = [], 0
    for number, x in enumerate(clouds):
        if _kind(x) != _kind(clouds[0]):
            raise ValueError(
                f"collate: expected every sample to have {_describe(clouds[0])}, but sample "
                f"{number} has {_describe(x)}."
            )
        coords.append(torch.cat([x.coords[:, :1] + items, x.coords[:, 1:]], 1))
        items += max(1, x.batch_size)
    features = torch.cat([x.features for x in clouds])
    return on_new_sites(features, torch.cat(coords), clouds[0].stride, clouds[0].shape, items)


def _join_tensors(tensors: Sequence[Tensor], **_: object) -> Tensor:
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])


def collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` for samples that are sparse tensors, or tuples or dicts that hold some.

    Sparse tensors become one, with a batch index for each sample. Tensors and arrays are joined
    along their first axis, so that labels of sites stay beside their rows. The rest is collated
    as by torch.
    """
    rules: Any = {SparseTensor: _join_sparse, Tensor: _join_tensors}
    return torch_collate.collate(
        samples, collate_fn_map=torch_collate.default_collate_fn_map | rules
    )
