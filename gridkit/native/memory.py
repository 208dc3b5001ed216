"""Allocates the outputs and workspaces of kernels."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from gridkit.toolchain import limits

_WORTH_CHECKING = 2**28
_poisoning = False


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """Fills new outputs with a value that no kernel gives, on autograd's threads too."""
    global _poisoning
    before, _poisoning = _poisoning, True
    try:
        yield
    finally:
        _poisoning = before


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of this dtype are computed and accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _check_size(operator: str, shape: Sequence[int], needed: int, device: torch.device) -> None:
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
    if (needed := math.prod(shape) * dtype.itemsize) > _WORTH_CHECKING:
        _check_size(operator, shape, needed, like.device)
    result = torch.empty(shape, dtype=dtype, device=like.device)
    if _poisoning:
        result.fill_(math.nan if dtype.is_floating_point else torch.iinfo(dtype).max)
    return result


def converted(operator: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `values.to(dtype)`, with the check of the size."""
    if values.dtype == dtype:
        return values
    return empty(operator, values.shape, values, dtype).copy_(values)
