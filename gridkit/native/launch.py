"""The one way from tensors to a kernel. csrc/arguments.h reads their addresses."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from gridkit.base import poisoning
from gridkit.build import loader
from gridkit.errors import CudaError, KernelArgumentError
from gridkit.native import arguments, binaries, memory
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu

# csrc/arguments.h reads this.
DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(loader.DTYPES)}
# A GPU's allocator refuses by itself what does not fit.
_UNCHECKED_WORKSPACE = functools.partial(torch.Tensor.new_empty, dtype=torch.uint8)


@functools.cache
def _cuda_binary(index: int) -> ModuleType:
    gpus = []
    for number in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(number)
        gpus.append(Gpu(card.name, Arch(card.major, card.minor), number))
    return binaries.cuda(gpus[index], tuple(gpus))


def binary_for(device: torch.device) -> ModuleType:
    return _cuda_binary(device.index) if device.type == "cuda" else binaries.cpu()


def emulates_cuda() -> bool:
    """Whether CPU tensors go to the CUDA kernels, as in some tests."""
    return bool(binaries.cpu().BACKEND == "emulated")


def runs_cuda_code(device: torch.device) -> bool:
    return device.type == "cuda" or emulates_cuda()


# An input in a tuple of one is passed as it lies in memory, for a kernel that is told its strides.
Argument = torch.Tensor | tuple[torch.Tensor] | Sequence[float] | float | None


def launch(kernel: str, given: dict[str, Argument] | None = None, /, **named: Argument) -> None:
    """Runs a kernel. The arguments have the names that its GK_KERNEL line in csrc gives them.

    An input that is not contiguous is copied. Outputs come from `memory.empty`, and so never are.
    From 15 arguments on, Python passes a dict far faster than keywords.
    """
    given = given or named
    first: Any
    for first in given.values():  # The binding checks that the others are on this one's device.
        if isinstance(first, torch.Tensor):
            break
    try:
        if not first.is_cuda:
            # Passed on every call, because a new Python thread does not inherit the setting.
            context = 0, 0, torch.get_num_threads()
            getattr(binaries.cpu(), kernel)(context, given, memory.workspace)
            return
        index = first.get_device()
        function = getattr(_cuda_binary(index), kernel)
        context = index, torch._C._cuda_getCurrentRawStream(index), 1
        workspace = memory.workspace if poisoning.active else _UNCHECKED_WORKSPACE
        if index == torch._C._cuda_getDevice():
            function(context, given, workspace)
        else:
            with torch.cuda.device(index):
                function(context, given, workspace)
    except CudaError as error:
        advice = "For the cause, run: python -m gridkit.selftest"
        raise CudaError(f"{kernel} on {first.device}: {error}.\n{advice}", error.code) from None
    except KernelArgumentError as error:
        values = {name: v[0] if isinstance(v, tuple) and v else v for name, v in given.items()}
        tensors = {name: v for name, v in values.items() if isinstance(v, torch.Tensor)}
        arguments.same_device(kernel, **tensors)
        found = ", ".join(f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors.items())
        raise ValueError(f"{kernel}: {error}, found {found}.") from None
