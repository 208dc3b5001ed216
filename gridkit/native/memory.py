"""Allocates the outputs and workspaces of kernels."""

import math
from collections.abc import Sequence

import torch

from gridkit.base import limits, poisoning
from gridkit.native import streams

_WORTH_CHECKING = 2**28
LOW_ADDRESS = 2**40  # A freed tensor's address is its offset alone, so most need no second look.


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


def refuse_if_freed(name: str, tensor: torch.Tensor) -> None:
    """FSDP frees a tensor's memory and leaves its shape, and neither torch nor a kernel notices."""
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel():
        raise RuntimeError(
            f"gridkit.{name}: expected tensors with memory, found one of {list(tensor.shape)} "
            "whose storage was freed.\nUnder FSDP, let each sharded module return its "
            "tensors alone, or in tuples, dicts or dataclasses."
        )


def empty(
    operator: str, shape: Sequence[int], like: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if math.prod(shape) > _WORTH_CHECKING // 8:
        check_size(operator, shape, like, dtype)
    # torch reads these forms fastest.
    result = like.new_empty(size=shape, dtype=dtype) if dtype else like.new_empty(size=shape)
    if poisoning.active:
        dtype = result.dtype
        result.fill_(math.nan if dtype.is_floating_point else torch.iinfo(dtype).max)
    return result


def workspace(like: torch.Tensor, size: int) -> torch.Tensor:
    """The bytes that a kernel asks for while it runs: see csrc/common/workspace.h."""
    if size > _WORTH_CHECKING:
        check_size("gridkit", [size], like, torch.uint8)
    result = like.new_empty(size, dtype=torch.uint8)
    return result.fill_(poisoning.BYTE) if poisoning.active else result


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
