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
    """The largest input of each window. Among equals, the first offset's gets the gradient.

    Only inputs that exist take part, and an empty window gives 0. For whole cells of an odd size,
    write `MaxPool(3, expand=True, padding=0)`.

    Args:
        kernel_size: As in `Conv3d`.
        stride: By default the kernel's size, or 1 with `offsets`.
        dilation: As in `Conv3d`.
        axes: D, from 1 to 4.
        region: As in `Conv3d`.
        offsets: As in `Conv3d`.
        expand: As in `Conv3d`.
        padding: As in `Conv3d`.
        allow_skips: As in `Conv3d`.

    Returns:
        When called as `layer(x)` or `layer(x, target)`, a tensor on the sites that a convolution
        would give.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> sparse.MaxPool(2)(x).features
        tensor([[6.]])
    """

    _HOW = "max"


class SumPool(_Pool):
    """The sum of the inputs that each window holds, with the arguments and results of `MaxPool`.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> sparse.SumPool(2)(x).features
        tensor([[9.]])
    """

    _HOW = "sum"


class AvgPool(_Pool):
    """The mean of the inputs that each window holds, with the arguments and results of `MaxPool`.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> sparse.AvgPool(2)(x).features
        tensor([[3.]])
    """

    _HOW = "mean"


class Unpool(_Unweighted):
    """Gives each finer site the features of the window that holds it, or the mean of several.

    A site in no window gets zeros.

    Args:
        kernel_size: As in `Conv3d`.
        stride: By default the kernel's size, or 1 with `offsets`.
        dilation: As in `Conv3d`.
        axes: D, from 1 to 4.
        region: As in `Conv3d`.
        offsets: As in `Conv3d`.
        generative: As in `ConvTranspose3d`.
        padding: As in `ConvTranspose3d`.
        allow_skips: As in `ConvTranspose3d`.

    Returns:
        When called as `layer(x)` or `layer(x, target)`, a tensor on the sites that a transposed
        convolution would give.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.Unpool(2)(sparse.SumPool(2)(x)).features.tolist()
        [[3.0], [3.0], [3.0]]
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
    """The largest features of each cloud.

    Returns:
        When called on a sparse tensor, a dense `[B, C]`, with zeros for an empty cloud.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> sparse.GlobalMaxPool()(x)
        tensor([[6.]])
    """

    _HOW = "max"


class GlobalSumPool(_GlobalPool):
    """The sum of each cloud.

    Returns:
        When called on a sparse tensor, a dense `[B, C]`, with zeros for an empty cloud.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> sparse.GlobalSumPool()(x)
        tensor([[9.]])
    """

    _HOW = "sum"


class GlobalAvgPool(_GlobalPool):
    """The mean of each cloud.

    Returns:
        When called on a sparse tensor, a dense `[B, C]`, with zeros for an empty cloud.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, torch.tensor([[1.0], [2.0], [6.0]]))
        >>> sparse.GlobalAvgPool()(x)
        tensor([[3.]])
    """

    _HOW = "mean"
