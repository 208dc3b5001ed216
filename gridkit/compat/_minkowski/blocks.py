"""The base of MinkowskiEngine's networks, and its residual blocks."""

from typing import Any, ClassVar

from torch import nn

from gridkit.compat._minkowski.features import ACTIVATIONS, MinkowskiBatchNorm
from gridkit.compat._minkowski.layers import MinkowskiConvolution
from gridkit.compat._minkowski.tensor import SparseTensor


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
        widths = [inplanes, *[planes] * (len(self._KERNELS) - 1), planes * self.expansion]
        for at, size in enumerate(self._KERNELS):
            window = (
                size,
                stride if at == self._KERNELS.index(3) else 1,
                dilation if size == 3 else 1,
            )
            conv = MinkowskiConvolution(widths[at], widths[at + 1], *window, dimension=dimension)
            self.add_module(f"conv{at + 1}", conv)
            self.add_module(
                f"norm{at + 1}", MinkowskiBatchNorm(widths[at + 1], momentum=bn_momentum)
            )
        self.relu = ACTIVATIONS["MinkowskiReLU"](inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> Any:
        out = x
        for number in range(1, len(self._KERNELS) + 1):
            out = getattr(self, f"conv{number}")(self.relu(out) if number > 1 else out)
            out = getattr(self, f"norm{number}")(out)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Residual):
    expansion, _KERNELS = 1, (3, 3)


class Bottleneck(_Residual):
    expansion, _KERNELS = 4, (1, 3, 1)
