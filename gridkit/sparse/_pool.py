"""Pooling, over a window or over each whole cloud. Only the inputs that exist take part."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from gridkit.native import arguments, memory
from gridkit.sparse._module import Module
from gridkit.sparse._ops.segments import reduce_rows
from gridkit.sparse._regions import Region
from gridkit.sparse._tensor import SparseTensor, assemble, check_sparse
from gridkit.sparse._window import Sizes, Windowed

Tables = tuple[Tensor | None, ...]


class _Pool(Windowed):
    def __init__(
        self,
        kernel_size: Sizes | None = None,
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        *,
        axes: int = 3,
        region: Region = "cube",
        offsets: Any = None,
        expand: bool = False,
        padding: Sizes | None = None,
    ) -> None:
        """The arguments are a convolution's, but as in torch `stride` defaults to the size."""
        axes = arguments.integer(type(self).__name__, "axes", axes, high=4)
        if stride is None:
            stride = 1 if kernel_size is None else kernel_size
        super().__init__(axes, kernel_size, stride, dilation, region, offsets, padding)
        self._check_padding(expand)
        self.expand = expand

    def _for_axes(self, axes: int) -> str:
        return f"Pass axes={axes}."

    def _reduce(self, features: Tensor, tables: Tables) -> Any:
        raise NotImplementedError

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        self._check_axes(x)
        sites, earlier = self._coarser(x, target, self.expand)
        tables = self._link(x._sites, sites).downwards(x.features)
        return assemble(self._reduce(x.features, tables), sites, earlier)


class MaxPool(_Pool):
    """The largest input of each window. Among equals, the first offset's gets the gradient."""

    def _reduce(self, features: Tensor, tables: Tables) -> Any:
        return torch.ops.gridkit.sparse_pool_max(features, *tables)[0]


class SumPool(_Pool):
    """The sum of each window."""

    def _reduce(self, features: Tensor, tables: Tables) -> Any:
        return torch.ops.gridkit.sparse_pool_sum(features, *tables)


class AvgPool(_Pool):
    """The mean of the inputs that each window holds."""

    def _reduce(self, features: Tensor, tables: Tables) -> Any:
        wide = features.to(memory.wide(features.dtype))
        counts = torch.ops.gridkit.sparse_pool_sum(wide.new_ones(wide.shape[0], 1), *tables)
        sums = torch.ops.gridkit.sparse_pool_sum(wide, *tables)
        return (sums / counts.clamp(min=1)).to(features.dtype)


class _GlobalPool(Module):
    _HOW: ClassVar[str]

    def forward(self, x: SparseTensor) -> Tensor:
        """Returns a dense `[B, C]`, with zeros for an empty cloud."""
        check_sparse(type(self).__name__, x)
        return reduce_rows(x.features, x.coords[:, 0].long(), x.batch_size, self._HOW)


class GlobalMaxPool(_GlobalPool):
    """The largest features of each cloud."""

    _HOW = "max"


class GlobalSumPool(_GlobalPool):
    """The sum of each cloud."""

    _HOW = "sum"


class GlobalAvgPool(_GlobalPool):
    """The mean of each cloud."""

    _HOW = "mean"
