"""The one place where tensors become pointers."""

import functools
from types import ModuleType
from typing import NamedTuple

import torch

from gridkit.errors import CudaError
from gridkit.native import arguments, binaries
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.machine import Gpu

_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(binaries.DTYPES)}


@functools.cache
def _cuda_binary(index: int) -> ModuleType:
    gpus = []
    for number in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(number)
        gpus.append(Gpu(card.name, Arch(card.major, card.minor), number))
    return binaries.cuda(gpus[index], tuple(gpus))


def binary_for(device: torch.device) -> ModuleType:
    return _cuda_binary(device.index) if device.type == "cuda" else binaries.cpu()


def runs_cuda_code(device: torch.device) -> bool:
    return binary_for(device).BACKEND in ("cuda", "emulated")


class Strided(NamedTuple):
    """An input that is passed as it lies in memory, to a kernel that is also told its strides."""

    tensor: torch.Tensor


def launch(kernel: str, /, **given: torch.Tensor | Strided | float | None) -> None:
    """Runs a kernel. The arguments have the names that its GK_KERNEL line in csrc gives them.

    An input that is not contiguous is copied. Outputs come from `memory.empty`, and so never are.
    """
    raw: dict[str, object] = {}
    tensors = {}  # Keeps the copies alive, of which the kernel gets only addresses.
    for name, value in given.items():
        if value is None or isinstance(value, (int, float)):
            raw[name] = value
            continue
        tensor = value.tensor if isinstance(value, Strided) else value.contiguous()
        tensors[name] = tensor
        raw[name] = (tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], tensor.shape)
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1:
        arguments.same_device(kernel, **tensors)
    (device,) = devices
    function = getattr(binary_for(device), kernel)
    try:
        if device.type == "cuda":
            with torch.cuda.device(device):
                function((device.index, torch.cuda.current_stream(device).cuda_stream, 1), **raw)
        else:
            # Passed on every call, because a new Python thread does not inherit the setting.
            function((0, 0, torch.get_num_threads()), **raw)
    except CudaError as error:
        message = f"{kernel} on {device}: {error}.\nFor the cause, run: python -m gridkit.selftest"
        raise CudaError(message, error.code) from None
    except ValueError as error:
        # Those of `require` in csrc/common/array.h start so. Others are a signal handler's.
        if type(error) is not ValueError or not str(error).startswith("expected "):
            raise
        found = ", ".join(f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors.items())
        raise ValueError(f"{kernel}: {error}, found {found}.") from None
