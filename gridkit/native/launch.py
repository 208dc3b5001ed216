"""The one way from tensors to a kernel. csrc/arguments.h reads their addresses."""

import functools
from types import ModuleType
from typing import NamedTuple

import torch

from gridkit.errors import CudaError
from gridkit.native import arguments, binaries, streams
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.machine import Gpu

# csrc/arguments.h reads this.
DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(binaries.DTYPES)}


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


def launch(kernel: str, /, **given: torch.Tensor | Strided | float | None) -> None:
    """Runs a kernel. The arguments have the names that its GK_KERNEL line in csrc gives them.

    An input that is not contiguous is copied. Outputs come from `memory.empty`, and so never are.
    """
    for value in given.values():  # The binding checks that the others are on this device.
        if isinstance(value, torch.Tensor):
            device = value.device
            break
    index = _gpu_index(device)
    function = getattr(binaries.cpu() if index is None else _cuda_binary(index), kernel)
    try:
        if index is None:
            # Passed on every call, because a new Python thread does not inherit the setting.
            function((0, 0, torch.get_num_threads()), given)
        elif index == torch._C._cuda_getDevice():
            function((index, streams.current(index), 1), given)
        else:
            with torch.cuda.device(index):
                function((index, streams.current(index), 1), given)
    except CudaError as error:
        message = f"{kernel} on {device}: {error}.\nFor the cause, run: python -m gridkit.selftest"
        raise CudaError(message, error.code) from None
    except ValueError as error:
        # Those of `require` in csrc/common/array.h start so. Others are a signal handler's.
        if type(error) is not ValueError or not str(error).startswith("expected "):
            raise
        values = {name: v.tensor if isinstance(v, Strided) else v for name, v in given.items()}
        tensors = {name: v for name, v in values.items() if isinstance(v, torch.Tensor)}
        arguments.same_device(kernel, **tensors)
        found = ", ".join(f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors.items())
        raise ValueError(f"{kernel}: {error}, found {found}.") from None
