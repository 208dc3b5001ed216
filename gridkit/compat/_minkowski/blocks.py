"""The base of MinkowskiEngine's networks, and its residual blocks."""

from typing import Any, ClassVar

from torch import nn

from gridkit.compat._minkowski.features import ACTIVATIONS, MinkowskiBatchNorm
from gridkit.compat._minkowski.layers import MinkowskiConvolution
from gridkit.compat._minkowski.tensor import SparseTensor
from gridkit.sparse import engine


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class _Residual(nn.Module):
    """The children are conv1, norm1, conv2 and so on."""

    expansion: ClassVar[int]
    _KERNELS: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        last = len(self._KERNELS)
        strided = self._KERNELS.index(3) + 1  # The first convolution of size 3.
        for number, size in enumerate(self._KERNELS, start=1):
            out_channels = planes * self.expansion if number == last else planes
            conv = MinkowskiConvolution(
                in_channels=inplanes if number == 1 else planes,
                out_channels=out_channels,
                kernel_size=size,
                stride=stride if number == strided else 1,
                dilation=dilation if size == 3 else 1,
                dimension=dimension,
            )
            self.add_module(f"conv{number}", conv)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(out_channels, momentum=bn_momentum))
        self.relu = ACTIVATIONS["MinkowskiReLU"](inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> Any:
        out, last = x, len(self._KERNELS)
        for number in range(1, last + 1):
            layers = [getattr(self, f"conv{number}"), getattr(self, f"norm{number}")]
            out = _through(layers if number == last else [*layers, self.relu], out)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def _through(layers: list[nn.Module], x: Any) -> Any:
    """A convolution and what follows it, in one pass if that can be."""
    done = 0
    if engine.may_replace_calls():
        convolution, tail, after = engine.fusable_at(layers, 0)
        if convolution is not None:
            x, done = convolution._with_tail(x, tail), after
    for layer in layers[done:]:
        x = layer(x)
    return x


class BasicBlock(_Residual):
    expansion = 1
    _KERNELS = (3, 3)


class Bottleneck(_Residual):
    expansion = 4
    _KERNELS = (1, 3, 1)
