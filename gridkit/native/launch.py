"""The one place where tensors become pointers."""

import functools
from types import ModuleType

import torch

from gridkit.errors import CudaError
from gridkit.native import arguments, binaries
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.machine import Gpu

_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(binaries.DTYPES)}


@functools.cache
def _cuda_binary(index: int) -> ModuleType:
    cards = enumerate(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    gpus = tuple(Gpu(card.name, Arch(card.major, card.minor), number) for number, card in cards)
    return binaries.cuda(gpus[index], gpus)


def binary_for(device: torch.device) -> ModuleType:
    return _cuda_binary(device.index) if device.type == "cuda" else binaries.cpu()


def runs_cuda_code(device: torch.device) -> bool:
    return binary_for(device).BACKEND in ("cuda", "emulated")


def _common_device(kernel: str, args: tuple[object, ...]) -> torch.device:
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    if len(devices) > 1:
        named = {f"argument {n}": a for n, a in enumerate(args) if isinstance(a, torch.Tensor)}
        arguments.same_device(kernel, **named)
    return devices.pop()


def launch(kernel: str, *args: torch.Tensor | float | None, strided: int = -1) -> None:
    """Inputs may have any strides. Outputs come from `memory.empty`, and so are never copied.

    Nor is the argument at the position `strided`, for a kernel that is told its strides.
    """
    packed = [
        arg.contiguous() if isinstance(arg, torch.Tensor) and at != strided else arg
        for at, arg in enumerate(args)
    ]
    device = _common_device(kernel, args)
    raw = [
        (arg.data_ptr(), _DTYPE_CODES[arg.dtype], arg.shape)
        if isinstance(arg, torch.Tensor)
        else arg
        for arg in packed
    ]
    function = getattr(binary_for(device), kernel)
    try:
        if device.type == "cuda":
            with torch.cuda.device(device):
                function((device.index, torch.cuda.current_stream(device).cuda_stream, 1), *raw)
        else:
            # Passed on every call, because a new Python thread does not inherit the setting.
            function((0, 0, torch.get_num_threads()), *raw)
    except CudaError as error:
        message = f"{kernel} on {device}: {error}.\nFor the cause, run: python -m gridkit.selftest"
        raise CudaError(message, error.code) from None
