"""Normalisation layers. Each returns the dtype that it was given, under autocast too."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gridkit.native import arguments, memory
from gridkit.sparse import _checks
from gridkit.sparse._batch_norm import (
    apply_to_rows,
    is_unhooked,
    may_replace_calls,
    with_own_kernels,
)
from gridkit.sparse._module import Module
from gridkit.sparse._ops.cloud_norm import standardize
from gridkit.sparse._ops.layer_norm import layer_norm
from gridkit.sparse._sync import SyncedBatchNorm, synchronised
from gridkit.sparse._tail import NORMS
from gridkit.sparse._tensor import SparseTensor, check_sparse


def _check_rows(layer: Module, features: Tensor, channels: int, weight: Tensor | None) -> None:
    name = type(layer).__name__
    arguments.shaped(name, "features", features, "N", channels)
    # As in torch, float32 parameters may serve 16-bit features.
    if weight is not None and weight.dtype != memory.wide(features.dtype):
        _checks.same_dtype(name, "features", features, "the weight", weight)


class BatchNorm(Module):
    """`torch.nn.BatchNorm1d`, kept as `.bn`, over the sites of the whole batch.

    Args:
        num_features: C.
        *args: As for `BatchNorm1d`.
        **options: As for `BatchNorm1d`.

    Returns:
        When called on a sparse tensor, one with the same sites and dtype.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [3.0]]))
        >>> sparse.BatchNorm(1)(x).features.detach().flatten().round(decimals=2)[[0, 2]]
        tensor([-1.2200,  1.2200])
    """

    def __init__(self, num_features: int, *args: Any, **options: Any) -> None:
        super().__init__()
        # A child and no base class, so that convert_sync_batchnorm can replace it.
        self.bn: _BatchNorm = nn.BatchNorm1d(num_features, *args, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        """Schedules assign to these, and it is the child that reads them."""
        if name in ("momentum", "eps", "track_running_stats"):
            setattr(self.bn, name, value)
        super().__setattr__(name, value)

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_sparse(type(self).__name__, x)
        return x.with_features(self._on_rows(x._features))

    def _on_rows(self, features: Tensor) -> Tensor:
        layer = self.bn
        _check_rows(self, features, layer.num_features, layer.weight)
        return apply_to_rows(layer, features).to(features.dtype)


NORMS[BatchNorm] = "bn"


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` over all ranks. Unlike torch's, it also runs on the CPU.

    A rank may have no sites, but must run the step. Every rank must take the same derivatives.

    Args:
        num_features: C.
        *args: As for `torch.nn.SyncBatchNorm`.
        **options: As for `torch.nn.SyncBatchNorm`.

    Returns:
        When called on a sparse tensor, one with the same sites and dtype.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.SyncBatchNorm(1)(x).features.shape
        torch.Size([3, 1])
    """

    def __init__(self, num_features: int, *args: Any, **options: Any) -> None:
        Module.__init__(self)
        self.bn = SyncedBatchNorm(num_features, *args, **options)

    def _on_rows(self, features: Tensor) -> Tensor:
        """On its own it runs the kernels that BatchNorm does, and so gives the same bits."""
        layer: Any = self.bn
        is_plain = may_replace_calls() and type(layer) is SyncedBatchNorm and is_unhooked(layer)
        out = with_own_kernels(layer, features) if is_plain and not layer.spans_ranks() else None
        return super()._on_rows(features) if out is None else out

    @staticmethod
    def convert_sync_batchnorm(module: nn.Module, process_group: Any = None) -> nn.Module:
        """Synchronises every batch normalisation in a network, sparse or dense.

        Args:
            module: The network.
            process_group: The ranks that share statistics, by default all.

        Returns:
            The converted network, with the same checkpoint keys.

        Examples:
            >>> model = sparse.Sequential(sparse.Conv3d(1, 8, 3), sparse.BatchNorm(8))
            >>> model = sparse.SyncBatchNorm.convert_sync_batchnorm(model)
        """
        return synchronised(module, process_group)


class _Affine(Module):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features = arguments.integer(type(self).__name__, "num_features", num_features)
        self.eps = eps
        ones = torch.ones(self.num_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(ones) if affine else None
        self.bias = nn.Parameter(torch.zeros_like(ones)) if affine else None

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.weight is not None}"

    def _checked(self, x: SparseTensor) -> Tensor:
        check_sparse(type(self).__name__, x)
        _check_rows(self, x.features, self.num_features, self.weight)
        _checks.beside_layer(type(self).__name__, x.features, self)
        return x.features

    def _over_clouds(self, x: SparseTensor, group: int) -> SparseTensor:
        features, items = self._checked(x), x._sites.coords[:, 0]
        return x.with_features(
            standardize(features, items, x.batch_size, self.eps, group, self.weight, self.bias)
        )


class InstanceNorm(_Affine):
    """Normalises each channel over the sites of each cloud.

    Args:
        num_features: C.
        eps: Added to the variance.
        affine: Whether each channel has a weight and a bias.
        device: Of the parameters.
        dtype: Of the parameters.

    Returns:
        When called on a sparse tensor, one with the same sites and dtype.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.rand(3, 8))
        >>> sparse.InstanceNorm(8)(x).features.shape
        torch.Size([3, 8])
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._over_clouds(x, 1)


class GroupNorm(_Affine):
    """Normalises each group of channels over the sites of each cloud, as torch's does a sample.

    Args:
        num_groups: It must divide the channels.
        num_channels: C.
        eps: Added to the variance.
        affine: Whether each channel has a weight and a bias.
        device: Of the parameters.
        dtype: Of the parameters.

    Returns:
        When called on a sparse tensor, one with the same sites and dtype.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.rand(3, 8))
        >>> sparse.GroupNorm(2, 8)(x).features.shape
        torch.Size([3, 8])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        name = type(self).__name__
        num_groups = arguments.integer(name, "num_groups", num_groups)
        num_channels = arguments.integer(name, "num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"{name}: expected num_groups that divides {num_channels} channels, found "
                f"{num_groups}.\nThe number of groups comes first, as in torch."
            )
        super().__init__(num_channels, eps, affine, device=device, dtype=dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {super().extra_repr()}"

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._over_clouds(x, self.num_channels // self.num_groups)


class LayerNorm(_Affine):
    """Normalises each site over its channels.

    Args:
        num_features: C.
        eps: Added to the variance.
        affine: Whether each channel has a weight and a bias.
        device: Of the parameters.
        dtype: Of the parameters.

    Returns:
        When called on a sparse tensor, one with the same sites and dtype.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.rand(3, 8))
        >>> sparse.LayerNorm(8)(x).features.shape
        torch.Size([3, 8])
    """

    def forward(self, x: SparseTensor) -> SparseTensor:
        features = self._checked(x).to(memory.wide(x.dtype))
        weight, bias = (p if p is None else p.to(features.dtype) for p in (self.weight, self.bias))
        return x.with_features(layer_norm(features, weight, bias, self.eps).to(x.dtype))
