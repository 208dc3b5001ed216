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
    """`out[c] = sum over k of in[c * stride + offsets[k]] @ weight[k]`.

    The weight is `[K, Cin / groups, Cout]`. An odd kernel is centred, and an even one has the
    offsets 0 to k - 1. `region` is "cube", "cross", "hybrid", or "cube" or "cross" for each axis;
    `offsets` `[K, D]` takes the place of both it and `kernel_size`.

    Stride 1 keeps the input's sites, and a larger one gives the distinct `floor(c / stride)`. With
    `expand=True` the output has every site whose window holds an input, within the shape if the
    input has one, and `padding` makes the offsets start at `-padding`. Without it, a window that
    would skip inputs by accident, such as a size of 3 at stride 3, needs `allow_skips=True`.
    """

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
    """`out[c * stride + offsets[k]] += in[c] @ weight[k]`, with the arguments of a convolution.

    The output has the sites of the level of that stride from which the input came. With
    `generative=True` it has every site that an input reaches.
    """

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
    __doc__ = _Conv.__doc__
    _AXES = 1


class Conv2d(_Conv):
    __doc__ = _Conv.__doc__
    _AXES = 2


class Conv3d(_Conv):
    __doc__ = _Conv.__doc__
    _AXES = 3


class Conv4d(_Conv):
    __doc__ = _Conv.__doc__
    _AXES = 4


class ConvTranspose1d(_ConvTranspose):
    __doc__ = _ConvTranspose.__doc__
    _AXES = 1


class ConvTranspose2d(_ConvTranspose):
    __doc__ = _ConvTranspose.__doc__
    _AXES = 2


class ConvTranspose3d(_ConvTranspose):
    __doc__ = _ConvTranspose.__doc__
    _AXES = 3


class ConvTranspose4d(_ConvTranspose):
    __doc__ = _ConvTranspose.__doc__
    _AXES = 4
