"""Pooling, over a window or over each whole cloud. Only the inputs that exist take part."""

from typing import Any, ClassVar

from torch import Tensor

from gridkit.native import arguments
from gridkit.sparse._functions import pool, pool_back
from gridkit.sparse._module import Module
from gridkit.sparse._ops.segments import reduce_rows
from gridkit.sparse._regions import Region
from gridkit.sparse._sliding import Sizes, SlidingLayer
from gridkit.sparse._tensor import SparseTensor, assemble, check_sparse


class _Unweighted(SlidingLayer):
    def __init__(
        self,
        axes: int,
        kernel_size: Sizes | None,
        stride: Sizes | None,
        dilation: Sizes,
        region: Region,
        offsets: Any,
        padding: Sizes | None,
        may_skip: bool,
    ) -> None:
        axes = arguments.integer(type(self).__name__, "axes", axes, high=4)
        if stride is None:
            stride = 1 if kernel_size is None else kernel_size
        super().__init__(axes, kernel_size, stride, dilation, region, offsets, padding, may_skip)

    def _for_axes(self, axes: int) -> str:
        return f"Pass axes={axes}."


class _Pool(_Unweighted):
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
        allow_skips: bool = False,
    ) -> None:
        """The arguments are a convolution's, but as in torch `stride` defaults to the size."""
        window = kernel_size, stride, dilation, region, offsets, padding
        super().__init__(axes, *window, allow_skips or expand)
        self._check_padding(self.padding, expand)
        self.expand = expand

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


class Unpool(_Unweighted):
    """Gives each finer site the features of the window that holds it, or the mean of several.

    The output's sites are chosen as by a transposed convolution. One in no window gets zeros.
    """

    _GOES_UP = True

    def __init__(
        self,
        kernel_size: Sizes | None = None,
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        *,
        axes: int = 3,
        region: Region = "cube",
        offsets: Any = None,
        generative: bool = False,
        padding: Sizes | None = None,
        allow_skips: bool = False,
    ) -> None:
        """The arguments are those of the pooling that it undoes."""
        window = kernel_size, stride, dilation, region, offsets, padding
        super().__init__(axes, *window, allow_skips or generative)
        self.generative = generative

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        self._check_axes(x)
        sites, earlier = self._finer(x, target, self.generative)
        return assemble(pool_back(self._link(sites, x._sites), x.features, "mean"), sites, earlier)


class _GlobalPool(Module):
    _HOW: ClassVar[str]

    def forward(self, x: SparseTensor) -> Tensor:
        """Returns a dense `[B, C]`, with zeros for an empty cloud."""
        check_sparse(type(self).__name__, x)
        return reduce_rows(x.features, x._sites.coords[:, 0].long(), x.batch_size, self._HOW)


class GlobalMaxPool(_GlobalPool):
    """The largest features of each cloud."""

    _HOW = "max"


class GlobalSumPool(_GlobalPool):
    """The sum of each cloud."""

    _HOW = "sum"


class GlobalAvgPool(_GlobalPool):
    """The mean of each cloud."""

    _HOW = "mean"
