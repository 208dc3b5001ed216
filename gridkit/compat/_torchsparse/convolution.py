"""What the convolutions of both versions have in common."""

import math

import torch
from torch import Tensor, nn

from gridkit.compat._torchsparse.helpers import ONES, Size, triple
from gridkit.compat._torchsparse.tensor import Sparse, check_rows, check_sparse
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers


def operands(
    where: str, feats: Tensor, weight: Tensor, bias: Tensor | None, size: Integers
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checked, in autocast's dtype, and with a weight of three axes."""
    arguments.tensor(where, "the weight", weight)
    volume = math.prod(size)
    if volume == 1 and weight.dim() == 2:
        weight = weight[None]
    if weight.dim() != 3:
        arguments.shaped(where, "a weight", weight, volume, "Cin", "Cout")
    return engine.operands(where, feats, weight, bias, (volume, weight.shape[1], weight.shape[2]))


def check_input(where: str, x: Sparse, is_pointwise: bool) -> None:
    """A pointwise layer reads no coordinates, so they may be anything."""
    if is_pointwise:
        check_sparse(where, x)
        arguments.tensor(where, "feats", x.feats)
    else:
        check_rows(where, x)


def pointwise(where: str, feats: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    feats, weight, bias = operands(where, feats, weight, bias, ONES)
    return engine.convolve_rows(feats, weight, bias)


class Convolution(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        transposed: bool,
    ) -> None:
        super().__init__()
        self.in_channels = arguments.integer("Conv3d", "in_channels", in_channels)
        self.out_channels = arguments.integer("Conv3d", "out_channels", out_channels)
        self.kernel_size = triple("Conv3d", "kernel_size", kernel_size)
        self.stride = triple("Conv3d", "stride", stride)
        triple("Conv3d", "dilation", dilation)
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(self.kernel_size)

    def _add_parameters(self, is_matrix: bool, bias: bool) -> None:
        matrix = (self.in_channels, self.out_channels)
        self.kernel = nn.Parameter(
            torch.empty(matrix if is_matrix else (self.kernel_volume, *matrix))
        )
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(matrix[1])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        channels = self.out_channels if self.transposed else self.in_channels
        bound = (channels * self.kernel_volume) ** -0.5
        for parameter in (self.kernel, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, bias={self.bias is not None}, transposed={self.transposed}"
        )
