"""Sparse convolution layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gridkit.native import arguments
from gridkit.sparse._functions import convolve, operands
from gridkit.sparse._ops.conv import convolve_rows
from gridkit.sparse._regions import Region
from gridkit.sparse._sliding import Sizes, SlidingLayer
from gridkit.sparse._tail import TAILED_FORWARDS, Tail
from gridkit.sparse._tensor import SparseTensor, assemble


class _Weighted(SlidingLayer):
    _AXES: ClassVar[int]
    bias: nn.Parameter | None

    def _make_weights(
        self, in_channels: int, out_channels: int, groups: int, bias: bool, **placement: Any
    ) -> None:
        name = type(self).__name__
        self.in_channels = arguments.integer(name, "in_channels", in_channels)
        self.out_channels = arguments.integer(name, "out_channels", out_channels)
        self.groups = arguments.integer(name, "groups", groups)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{name}: expected groups that divide {in_channels} and {out_channels} channels, "
                f"found {groups}."
            )
        shape = len(self.offsets), self.in_channels // self.groups, self.out_channels
        self.weight = nn.Parameter(torch.empty(shape, **placement))
        offset = nn.Parameter(torch.empty(self.out_channels, **placement)) if bias else None
        self.register_parameter("bias", offset)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As torch's convolutions do."""
        bound = 1 / math.sqrt(self.weight.shape[0] * self.weight.shape[1])
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        tail = f"groups={self.groups}, bias={self.bias is not None}"
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, {tail}"

    def _operands(self, x: SparseTensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if not isinstance(x, SparseTensor) or len(x._sites.stride) != self._AXES:
            self._check_axes(x)
        x._sites.follow_changes()
        shape = len(self._offsets) // self._AXES, self.in_channels // self.groups, self.out_channels
        weight: Any
        try:  # nn.Module's own look-up takes as long as all the checks.
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # As under a parametrization.
            weight, bias = self.weight, self.bias
        return operands(type(self).__name__, x._features, weight, bias, shape, self.groups)


class _Conv(_Weighted):
    """A convolution over any number of axes. Conv3d describes it."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes | None = None,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = False,
        *,
        region: Region = "cube",
        offsets: Any = None,
        expand: bool = False,
        padding: Sizes | None = None,
        allow_skips: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, dilation, region, offsets, padding
        super().__init__(self._AXES, *window, allow_skips or expand)
        self._check_padding(self.padding, expand)
        self.expand = expand
        self._make_weights(in_channels, out_channels, groups, bias, device=device, dtype=dtype)

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        """`target` gives the output's sites."""
        return self._with_tail(x, None, target)

    def _keeps_sites(self) -> bool:
        return self._unstrided and not self.expand

    def _with_tail(
        self, x: SparseTensor, tail: Tail | None, target: SparseTensor | None = None
    ) -> SparseTensor:
        features, weight, bias = self._operands(x)
        sites, earlier = x._sites, x._earlier
        if target is not None or self.expand or not self._unstrided:
            sites, earlier = self._coarser(x, target, self.expand)
        pointwise = self._mirror == (0,)  # The only offset is its own opposite, so it is zero.
        if sites is x._sites and pointwise and self.groups == 1:
            out = convolve_rows(features, weight, bias)
            return assemble(out if tail is None else tail.applied(out), sites, earlier)
        link = sites.link(x._sites, self._offsets, self.stride, self._mirror)
        return assemble(convolve(link, features, weight, bias, tail), sites, earlier)


class _ConvTranspose(_Weighted):
    """A transposed convolution over any number of axes. ConvTranspose3d describes it."""

    _GOES_UP = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes | None = None,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = False,
        *,
        region: Region = "cube",
        offsets: Any = None,
        generative: bool = False,
        padding: Sizes | None = None,
        allow_skips: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = kernel_size, stride, dilation, region, offsets, padding
        super().__init__(self._AXES, *window, allow_skips or generative)
        self.generative = generative
        self._make_weights(in_channels, out_channels, groups, bias, device=device, dtype=dtype)

    def forward(self, x: SparseTensor, target: SparseTensor | None = None) -> SparseTensor:
        """`target` gives the output's sites."""
        return self._with_tail(x, None, target)

    def _keeps_sites(self) -> bool:
        return self._unstrided and not self.generative

    def _with_tail(
        self, x: SparseTensor, tail: Tail | None, target: SparseTensor | None = None
    ) -> SparseTensor:
        checked = self._operands(x)
        sites, earlier = self._finer(x, target, self.generative)
        out = convolve(self._link(sites, x._sites), *checked, tail, upwards=True)
        return assemble(out, sites, earlier)


TAILED_FORWARDS.update([_Conv.forward, _ConvTranspose.forward])


class Conv1d(_Conv):
    """`Conv3d` over one axis, with the same arguments and results.

    Examples:
        >>> sparse.Conv1d(4, 8, kernel_size=3).weight.shape
        torch.Size([3, 4, 8])
    """

    _AXES = 1


class Conv2d(_Conv):
    """`Conv3d` over two axes, with the same arguments and results.

    Examples:
        >>> sparse.Conv2d(4, 8, kernel_size=3).weight.shape
        torch.Size([9, 4, 8])
    """

    _AXES = 2


class Conv3d(_Conv):
    """A sparse convolution: `out[c] = sum over k of in[c * stride + offsets[k]] @ weight[k]`.

    `.weight` is `[K, Cin / groups, Cout]`, and `.offsets` is `[K, D]`, on the CPU. You can assign
    to `stride`, `dilation` and `padding`, as in torch, but not another `kernel_size`.

    Stride 1 keeps the input's sites, in their order. A larger one gives the distinct
    `floor(c / stride)`. New sites are numbered as they are first reached: by the first offset from
    each input row in turn, then by the second offset, and so on.

    A centred window of size 3 at stride 3 leaves the last third of its cell to the next cell, which
    may have no site. So such a layer raises ValueError. A size of 1 at stride 2, and your own
    `offsets`, skip on purpose and are accepted. For size 3 at stride 3, choose one of these:

    | This layer | The transposed one | Windows |
    |---|---|---|
    | `expand=True, padding=0` | `padding=0` | Whole cells, as in torch |
    | `expand=True` | `padding=1` | Centred, and every input is read |
    | `allow_skips=True` | `allow_skips=True` | Centred, as in MinkowskiEngine |

    torch's `FlopCounterMode` counts the layer and its gradients by the pairs that exist, which
    waits for the GPU, or by full windows for fake and meta tensors.

    Args:
        in_channels: Cin.
        out_channels: Cout.
        kernel_size: One size, or one for each axis. An odd one is centred, and an even one has the
            offsets 0 to k - 1.
        stride: The output's cell, in cells of the input.
        dilation: The distance between offsets.
        groups: As in torch.
        bias: Whether to add one.
        region: The offsets, in the order of the weight's rows. "cube" is the box, with the last
            axis fastest. "cross" is the centre, and then `1..r` and `-r..-1` on each axis, for odd
            sizes. "hybrid" is MinkowskiEngine's HYBRID in its order, a box over three axes and a
            line along the fourth. A sequence gives "cube" or "cross" for each axis.
        offsets: `[K, D]`, in place of `kernel_size` and `region`.
        expand: Gives the output every site whose window holds an input, as spconv's `SparseConv3d`
            does. If the input has a `shape`, the output gets the one that torch's dense layer would
            give, and no sites beyond it.
        padding: Only with `expand`. It shifts the window so that its first offset is `-padding`.
        allow_skips: Accepts a window that leaves inputs unread.
        device: Of the parameters.
        dtype: Of the parameters.

    Returns:
        When called as `layer(x)`, a sparse tensor. `layer(x, target)` puts it on the target's
        sites.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.Conv3d(1, 8, 3)(x).features.shape
        torch.Size([3, 8])
        >>> sparse.Conv3d(1, 8, 2, stride=2)(x).coords.tolist()
        [[0, 0, 0, 0]]
    """

    _AXES = 3


class Conv4d(_Conv):
    """`Conv3d` over four axes, with the same arguments and results.

    Examples:
        >>> sparse.Conv4d(4, 8, kernel_size=3).weight.shape
        torch.Size([81, 4, 8])
    """

    _AXES = 4


class ConvTranspose1d(_ConvTranspose):
    """`ConvTranspose3d` over one axis, with the same arguments and results.

    Examples:
        >>> sparse.ConvTranspose1d(4, 8, kernel_size=3).weight.shape
        torch.Size([3, 4, 8])
    """

    _AXES = 1


class ConvTranspose2d(_ConvTranspose):
    """`ConvTranspose3d` over two axes, with the same arguments and results.

    Examples:
        >>> sparse.ConvTranspose2d(4, 8, kernel_size=3).weight.shape
        torch.Size([9, 4, 8])
    """

    _AXES = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution: `out[c * stride + offsets[k]] += in[c] @ weight[k]`.

    The output has the sites of the earlier, finer level from which the input was made.

    Args:
        in_channels: Cin.
        out_channels: Cout.
        kernel_size: As in `Conv3d`.
        stride: It must divide the input's stride. So 2 takes a tensor of stride 2 or 4, and refuses
            one of stride 1.
        dilation: As in `Conv3d`.
        groups: As in torch.
        bias: Whether to add one.
        region: As in `Conv3d`.
        offsets: As in `Conv3d`.
        generative: Gives the output every site that an input reaches. If the input has a `shape`,
            the output gets the one that torch's dense layer would give, and no sites beyond it.
        padding: Shifts the window so that its first offset is `-padding`.
        allow_skips: Accepts a window that misses sites, as a centred 3 at stride 3 does unless
            `expand=True` made the input with the same window.
        device: Of the parameters.
        dtype: Of the parameters.

    Returns:
        When called as `layer(x)`, a sparse tensor. `layer(x, target)` puts it on the target's
        sites.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> coarse = sparse.Conv3d(1, 8, 2, stride=2)(x)
        >>> sparse.ConvTranspose3d(8, 4, 2, stride=2)(coarse).coords.equal(x.coords)
        True
    """

    _AXES = 3


class ConvTranspose4d(_ConvTranspose):
    """`ConvTranspose3d` over four axes, with the same arguments and results.

    Examples:
        >>> sparse.ConvTranspose4d(4, 8, kernel_size=3).weight.shape
        torch.Size([81, 4, 8])
    """

    _AXES = 4
