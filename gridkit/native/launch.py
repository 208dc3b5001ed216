"""The one place where tensors become pointers."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import torch

from gridkit.errors import CudaError
from gridkit.native import arguments, binaries, streams
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.machine import Gpu

_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(binaries.DTYPES)}
_NUMBERS = {type(None), bool, int, float}


@functools.cache
def _cuda_binary(index: int) -> ModuleType:
    gpus = []
    for number in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(number)
        gpus.append(Gpu(card.name, Arch(card.major, card.minor), number))
    return binaries.cuda(gpus[index], tuple(gpus))


@functools.cache  # Reading a device's type takes several times as long as this look-up.
def _gpu_index(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def binary_for(device: torch.device) -> ModuleType:
    index = _gpu_index(device)
    return binaries.cpu() if index is None else _cuda_binary(index)


def runs_cuda_code(device: torch.device) -> bool:
    return binary_for(device).BACKEND in ("cuda", "emulated")


class Strided(NamedTuple):
    """An input that is passed as it lies in memory, to a kernel that is also told its strides."""

    tensor: torch.Tensor


_ARRAYS = {torch.Tensor, torch.nn.Parameter, Strided}


def launch(kernel: str, /, **given: torch.Tensor | Strided | float | None) -> None:
    """Runs a kernel. The arguments have the names that its GK_KERNEL line in csrc gives them.

    An input that is not contiguous is copied. Outputs come from `memory.empty`, and so never are.
    """
    raw: dict[str, Any] = given  # Each tensor is replaced by its address, dtype and shape.
    tensors = {}  # Keeps the copies alive, of which the kernel gets only addresses.
    device: Any = None
    for name, value in raw.items():
        kind = type(value)
        if kind in _NUMBERS or (kind not in _ARRAYS and isinstance(value, (int, float))):
            continue
        tensors[name] = tensor = value.tensor if kind is Strided else value.contiguous()
        raw[name] = (tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], tensor.shape)
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            arguments.same_device(kernel, **tensors)
    index = _gpu_index(device)
    function = getattr(binaries.cpu() if index is None else _cuda_binary(index), kernel)
    try:
        if index is None:
            # Passed on every call, because a new Python thread does not inherit the setting.
            function((0, 0, torch.get_num_threads()), **raw)
        elif index == torch._C._cuda_getDevice():
            function((index, streams.current(index), 1), **raw)
        else:
            with torch.cuda.device(index):
                function((index, streams.current(index), 1), **raw)
    except CudaError as error:
        message = f"{kernel} on {device}: {error}.\nFor the cause, run: python -m gridkit.selftest"
        raise CudaError(message, error.code) from None
    except ValueError as error:
        # Those of `require` in csrc/common/array.h start so. Others are a signal handler's.
        if type(error) is not ValueError or not str(error).startswith("expected "):
            raise
        found = ", ".join(f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors.items())
        raise ValueError(f"{kernel}: {error}, found {found}.") from None
