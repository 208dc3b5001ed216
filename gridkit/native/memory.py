"""Allocates the outputs and workspaces of kernels."""

import math
from collections.abc import Sequence

import torch

from gridkit.native import streams
from gridkit.toolchain import limits, poisoning

_WORTH_CHECKING = 2**28


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of this dtype are computed and accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_size(
    operator: str, shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None
) -> None:
    needed = math.prod(shape) * (dtype or like.dtype).itemsize
    if needed <= _WORTH_CHECKING:
        return
    device = like.device
    # Linux grants more than it has, and kills the process once the kernel writes to it.
    on_gpu = device.type == "cuda"
    room = torch.cuda.get_device_properties(device).total_memory if on_gpu else limits.memory()
    if needed > room:
        raise torch.OutOfMemoryError(
            f"{operator}: a result of shape {list(shape)} needs {needed / 2**30:,.1f} GiB, and "
            f"{device} has {room / 2**30:,.1f} GiB to allocate.\nUse a smaller size or batch."
        )


def empty(
    operator: str, shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    dtype = dtype or like.dtype
    if math.prod(shape) * dtype.itemsize > _WORTH_CHECKING:
        check_size(operator, shape, like, dtype)
    result = like.new_empty(size=shape, dtype=dtype)
    if poisoning.active:
        result.fill_(math.nan if dtype.is_floating_point else torch.iinfo(dtype).max)
    return result


def converted(operator: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `values.to(dtype)`, with the check of the size."""
    if values.dtype == dtype:
        return values
    return empty(operator, values.shape, values, dtype).copy_(values)


def constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.tensor`, which would wait for the GPU.

    It is never cached. torch.compile warms a CUDA graph up inside the graph's own memory pool,
    without a sign that code could see, and nothing that is allocated there may outlive the call.
    """
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    if streams.capturing(device):
        # A captured copy would read the host's memory at each replay. A fill carries its value.
        result = torch.zeros(len(values), dtype=dtype, device=device)
        for element, value in zip(result, values, strict=True):
            if value != 0:
                element.fill_(value)
        return result
    # torch does not reuse pinned memory until the copy from it has run.
    staged = torch.tensor(values, dtype=dtype, device="cpu").pin_memory()
    return staged.to(device, non_blocking=True)
