"""Asks the driver about its GPUs. driver.py runs this file as a script, as a driver can hang.

Each fact is printed as soon as it is known, so that what came before a crash is kept.
"""

import contextlib
import ctypes
import json
import sys
import uuid
from collections.abc import Callable
from typing import Any

PREFIX = "gridkit-probe "
_CAPABILITY_ATTRIBUTES = (75, 76)


def _say(**facts: object) -> None:
    print("\n" + PREFIX + json.dumps(facts), flush=True)


def _loaded_file() -> str | None:
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        for line in maps:
            if "/libcuda.so" in line:
                return line.split(maxsplit=5)[-1].strip()
    return None


def _identities(name: str, own: uuid.UUID | None, whole: uuid.UUID | None) -> dict[str, str | None]:
    """A device's `uuid` and, for a MIG slice, its `parent`, as `nvidia-smi -L` writes them.

    `own` is from cuDeviceGetUuid_v2, which drivers before CUDA 11.4 lack. `whole` is from
    cuDeviceGetUuid, which gives a slice the identity of the GPU that it is cut from.
    """
    if own and whole and own != whole:
        return {"uuid": f"MIG-{own}", "parent": f"GPU-{whole}"}
    if whole and not own and " MIG " in name:
        # No identity is better than one that all the slices share.
        return {"uuid": None, "parent": f"GPU-{whole}"}
    known = own or whole
    return {"uuid": f"GPU-{known}" if known else None, "parent": None}


def _ask_cuda() -> None:
    # Plain libcuda.so may be the toolkit's stub. WSL keeps the driver in a folder of its own.
    for name in ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"):
        with contextlib.suppress(OSError):
            cuda = ctypes.CDLL(name)
            break
    else:
        return
    _say(library=_loaded_file() or name)

    def optional(function: str, *args: object) -> bool:
        return hasattr(cuda, function) and getattr(cuda, function)(*args) == 0

    def integer(function: str, *args: int) -> int:
        value = ctypes.c_int()
        essential(getattr(cuda, function)(ctypes.byref(value), *args))
        return value.value

    def identity(function: str, device: ctypes.c_int) -> uuid.UUID | None:
        raw = ctypes.create_string_buffer(16)
        return uuid.UUID(bytes=raw.raw) if optional(function, raw, device) else None

    def essential(status: int) -> None:
        if status != 0:
            _say(error=status)
            sys.exit()

    _say(cuda=integer("cuDriverGetVersion"))
    essential(cuda.cuInit(0))
    for index in range(integer("cuDeviceGetCount")):
        device = ctypes.c_int(index)
        optional("cuDeviceGet", ctypes.byref(device), index)
        capability = [
            integer("cuDeviceGetAttribute", a, device.value) for a in _CAPABILITY_ATTRIBUTES
        ]
        label = ctypes.create_string_buffer(256)
        optional("cuDeviceGetName", label, len(label), device)
        name = label.value.decode(errors="replace")
        own, whole = identity("cuDeviceGetUuid_v2", device), identity("cuDeviceGetUuid", device)
        _say(name=name, capability=capability, **_identities(name, own, whole))


def _ask_nvml() -> None:
    import pynvml

    def optional(function: Callable[..., Any], *args: object) -> Any:
        try:
            value = function(*args)
        except pynvml.NVMLError:
            return None
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    pynvml.nvmlInit()
    _say(
        release=optional(pynvml.nvmlSystemGetDriverVersion),
        cuda=optional(pynvml.nvmlSystemGetCudaDriverVersion),
    )
    for index in range(pynvml.nvmlDeviceGetCount()):
        handle = optional(pynvml.nvmlDeviceGetHandleByIndex, index)
        if handle is not None:
            _say(
                name=optional(pynvml.nvmlDeviceGetName, handle),
                capability=optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
                uuid=optional(pynvml.nvmlDeviceGetUUID, handle),
            )


if __name__ == "__main__":
    {"cuda": _ask_cuda, "nvml": _ask_nvml}[sys.argv[1]]()
