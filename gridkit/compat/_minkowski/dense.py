"""Conversions between dense tensors and sparse ones."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.compat._minkowski.layers import MinkowskiModuleBase
from gridkit.compat._minkowski.rows import check_rows
from gridkit.compat._minkowski.tensor import SparseTensor, TensorField
from gridkit.native import arguments


def _check_shape(where: str, shape: Sequence[int]) -> None:
    if len(shape) < 3:
        raise ValueError(
            f"{where}: expected a batch, channels and at least one more axis, found the shape "
            f"{list(shape)}.\nFor a single cloud, add the batch with x[None]."
        )


def _all_cells(shape: Sequence[int], device: torch.device | str) -> Tensor:
    sides = shape[0], *shape[2:]
    ranges = [torch.arange(side, dtype=torch.int32, device=device) for side in sides]
    return torch.stack(torch.meshgrid(*ranges, indexing="ij"), -1).flatten(0, -2)


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every cell of a tensor `[B, C, ...]`, with the last axis the fastest."""
    _check_shape("dense_coordinates", shape)
    return _all_cells(shape, "cpu")


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """The cells that have a channel other than 0. `format` names the axes, as in "BXXC"."""
    arguments.tensor("to_sparse", "x", x)
    _check_shape("to_sparse", x.shape)
    usual = "BC" + "X" * (x.dim() - 2)
    axes = usual if format is None else format
    if len(axes) != x.dim() or axes[0] != "B" or axes.count("B") != 1 or axes.count("C") != 1:
        raise ValueError(
            f"to_sparse: expected a format of {x.dim()} letters, with B first and one C, found "
            f"{format!r}.\nPass one such as {usual!r}."
        )
    if coordinates is not None:
        warnings.warn(
            "to_sparse: as in MinkowskiEngine, `coordinates` has no effect. to_sparse_all uses it.",
            stacklevel=2,
        )
    cells = x.movedim(axes.index("C"), -1)
    kept = (cells != 0).any(-1).nonzero()
    return SparseTensor(cells[kept.unbind(1)], kept.int(), device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every cell. `coordinates` has a row for each, in the order of `dense_coordinates`."""
    arguments.tensor("to_sparse_all", "dense_tensor", dense_tensor)
    _check_shape("to_sparse_all", dense_tensor.shape)
    if coordinates is None:
        coordinates = _all_cells(dense_tensor.shape, dense_tensor.device)
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if not isinstance(input, Tensor):
            raise TypeError(
                "MinkowskiToSparseTensor: expected a TensorField or a dense tensor, found "
                f"{type(input).__name__}.\nA SparseTensor needs no conversion."
            )
        # MinkowskiEngine keeps the zeros if it has no coordinates, and models learnt with them.
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        check_rows("MinkowskiToDenseTensor", input, SparseTensor)
        return input.dense(shape=self.shape)[0]
