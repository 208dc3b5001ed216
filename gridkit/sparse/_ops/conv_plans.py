"""The arguments that tell a convolution's kernel how to cut its work."""

import functools
import math

import torch
from torch import Tensor

from gridkit.native.launch import emulates_cuda
from gridkit.sparse._ops import tiles

EMULATED = tiles.Gpu(108)  # The emulator runs CUDA code on CPU tensors, planned for an A100.


@functools.cache
def gpu_of(device: torch.device) -> tiles.Gpu:
    card = torch.cuda.get_device_properties(device)
    # A binary that was built without wgmma follows such a plan with its other kernels.
    return tiles.Gpu(card.multi_processor_count, (card.major, card.minor) == (9, 0))


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9, reading allow_tf32 raises if the newer setting was used.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"


def plan_forward(
    features: Tensor, shape: torch.Size, groups: int, columns: int
) -> tiles.Forward | None:
    """For a weight of this shape. The CPU and a depthwise layer need none."""
    if not (features.is_cuda or emulates_cuda()):
        return None
    offsets, group_in, channels = shape
    if group_in == 1 and channels == groups:
        return None
    numbers = features.itemsize, features.dtype == torch.float32 and _allows_tf32()
    layer = tiles.Layer(columns, offsets, group_in, channels // groups, groups, *numbers)
    return tiles.forward(layer, gpu_of(features.device) if features.is_cuda else EMULATED)


def plan_gradient(features: Tensor, shape: list[int], groups: int, columns: int) -> tiles.Gradient:
    """The same for the weight's gradient."""
    if not (features.is_cuda or emulates_cuda()):
        # Up to 32 runs of at least 8,192 columns, whose sums have at most 2^21 elements in all.
        return tiles.Gradient(0, min(columns // 8192, 32, 2**21 // math.prod(shape)))
    offsets, group_in, channels = shape
    numbers = features.itemsize, features.dtype == torch.float32 and _allows_tf32()
    layer = tiles.Layer(columns, offsets, group_in, channels // groups, groups, *numbers)
    return tiles.gradient(layer, gpu_of(features.device) if features.is_cuda else EMULATED)
