"""Pooling, over a window or over each whole cloud. Only the inputs that exist take part."""

from typing import Any, ClassVar

from torch import Tensor

from gridkit.native import arguments
from gridkit.sparse._functions import pool
from gridkit.sparse._module import Module
from gridkit.sparse._ops.segments import reduce_rows
from gridkit.sparse._regions import Region
from gridkit.sparse._sliding import Sizes, SlidingLayer
from gridkit.sparse._tensor import SparseTensor, assemble, check_sparse


class _Pool(SlidingLayer):
    _HOW: ClassVar[str]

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
        self._check_padding(self.padding, expand)
        self.expand = expand

    def _for_axes(self, axes: int) -> str:
        return f"Pass axes={axes}."

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        self._check_axes(x)
        sites, earlier = self._coarser(x, target, self.expand)
        out = pool(self._link(x._sites, sites), x.features, self._HOW)
        return assemble(out, sites, earlier)


class MaxPool(_Pool):
    """The largest input of each window. Among equals, the first offset's gets the gradient."""

    _HOW = "max"


class SumPool(_Pool):
    """The sum of each window."""

    _HOW = "sum"


class AvgPool(_Pool):
    """The mean of the inputs that each window holds."""

    _HOW = "mean"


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
