"""Batches of clouds for a DataLoader."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils import collate as torch_collate

from gridkit.sparse import _checks
from gridkit.sparse._tensor import SparseTensor, check_sparse, on_new_sites


def _kind(x: SparseTensor) -> tuple[object, ...]:
    """What the samples of one batch must have in common."""
    return x.features.shape[1], x.dtype, x.device, x.stride, x.shape


def _describe(x: SparseTensor) -> str:
    channels, dtype, device, stride, shape = _kind(x)
    return f"{channels} channels in {dtype} on {device}, stride {stride}, shape {shape}"


def _join_sparse(clouds: Sequence[SparseTensor]) -> SparseTensor:
    coords, items = [], 0
    for number, x in enumerate(clouds):
        check_sparse("collate", x)
        if _kind(x) != _kind(clouds[0]):
            raise ValueError(
                f"collate: expected every sample to have {_describe(clouds[0])}, but sample "
                f"{number} has {_describe(x)}."
            )
        coords.append(torch.cat([x._sites.coords[:, :1] + items, x._sites.coords[:, 1:]], 1))
        items += max(1, x.batch_size)
    features = torch.cat([x.features for x in clouds])
    return on_new_sites(features, torch.cat(coords), clouds[0].stride, clouds[0].shape, items)


def _join_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])


@dataclass(frozen=True)
class RowsOf:
    """Marks row numbers of one sample, so that `collate` makes them those of the batch.

    Args:
        x: The sample's sparse tensor.
        rows: Rows of `x`, such as `voxelize` returns. A negative one stands for no row, and stays
            as it is.

    Examples:
        >>> x, rows = sparse.voxelize(torch.eye(3), 1.0)
        >>> batch, rows = sparse.collate([(x, sparse.RowsOf(x, rows))] * 2)
        >>> rows.tolist()
        [0, 1, 2, 3, 4, 5]
    """

    x: SparseTensor
    rows: Tensor

    def __post_init__(self) -> None:
        check_sparse("RowsOf", self.x)
        _checks.whole_numbers("RowsOf", "rows", self.rows, "Pass the rows that voxelize returns.")


def _join_rows(samples: Sequence[RowsOf], **_: object) -> Tensor:
    shifted, earlier_rows = [], 0
    for number, sample in enumerate(samples):
        rows, count = sample.rows.long(), len(sample.x._sites.coords)
        if (rows >= count).any():
            raise ValueError(
                f"collate: expected rows below {count} in sample {number}, found {int(rows.max())}."
                "\nGive RowsOf the tensor that voxelize returned with them."
            )
        shifted.append(torch.where(rows < 0, rows, rows + earlier_rows))
        earlier_rows += count
    return _join_tensors(shifted)


def _numbers_the_rows(tensor: Tensor, x: SparseTensor) -> bool:
    """Whether it holds every row number of `x` and nothing else, as labels hardly ever do."""
    count = len(x._sites.coords)
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64) or len(tensor) < count:
        return False
    if len(tensor) == 0:
        return True
    least, most = tensor.aminmax()
    return bool(least == 0 and most == count - 1 and tensor.bincount().all())


def _refuse_unmarked_rows(fields: list[Sequence[Any]]) -> None:
    """Each field has one value from each sample."""
    sparse_fields = [field for field in fields if isinstance(field[0], SparseTensor)]
    tensor_fields = [field for field in fields if isinstance(field[0], Tensor)]
    for clouds, tensors in itertools.product(sparse_fields, tensor_fields):
        # Only a later sample's rows need a shift.
        needs_a_shift = len(clouds) == len(tensors) and any(t.numel() for t in tensors[1:])
        if needs_a_shift and all(map(_numbers_the_rows, tensors, clouds)):
            raise ValueError(
                "collate: expected row numbers to be marked, found a tensor that names every row "
                "of its cloud, as the rows from voxelize do. Every cloud would read the first.\n"
                "Let each sample hold sparse.RowsOf(x, rows), which collate shifts. To have the "
                "numbers joined as they are, give them a second axis: rows[:, None]."
            )


def collate(samples: Sequence[Any]) -> Any:
    """A DataLoader's `collate_fn` for samples that hold sparse tensors.

    Sparse tensors become one, with a batch index for each sample. Tensors and arrays are joined
    along their first axis, so that labels stay beside their rows. A `RowsOf` becomes a tensor of
    rows in the batch. The rest is collated as by torch.

    Args:
        samples: Sparse tensors, alone or in tuples and dicts.

    Returns:
        One batch, with the structure of a sample.

    Raises:
        ValueError: Plain integers name every row of their cloud, as the rows from `voxelize` do.
            Mark them with `RowsOf`, or give them a second axis to have them joined as they are.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> batch, weights = sparse.collate([(x, torch.ones(3)), (x, torch.ones(3))])
        >>> batch.batch_size, weights.shape
        (2, torch.Size([6]))
    """
    fields: list[Sequence[Any]] = []

    def note_and_join(field: Sequence[Any], **_: object) -> SparseTensor | Tensor:
        fields.append(field)
        return _join_tensors(field) if isinstance(field[0], Tensor) else _join_sparse(field)

    rules: Any = {SparseTensor: note_and_join, Tensor: note_and_join, RowsOf: _join_rows}
    batch = torch_collate.collate(
        samples, collate_fn_map=torch_collate.default_collate_fn_map | rules
    )
    _refuse_unmarked_rows(fields)
    return batch
