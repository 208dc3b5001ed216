"""Calls one kernel of any binary with NumPy arrays, through that binary's own memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gridkit.base import poisoning
from gridkit.build.loader import DTYPES


@dataclass(frozen=True)
class In:
    values: ArrayLike
    dtype: str


@dataclass(frozen=True)
class Out:
    shape: tuple[int, ...]
    dtype: str
    known: ArrayLike | None = None  # Worked out from the definition. None: ask the CPU kernel.


@dataclass(frozen=True)
class InOut:
    """An input that the kernel updates."""

    values: ArrayLike
    dtype: str
    known: ArrayLike | None = None


@dataclass(frozen=True)
class Scratch:
    shape: tuple[int, ...]
    dtype: str


Call = dict[
    str, In | Out | InOut | Scratch | Sequence[float] | float | None
]  # A kernel's arguments, by name.


@dataclass(frozen=True)
class Bench:
    """What a case makes its calls from."""

    dtype: str
    random: np.random.Generator
    on_cpu: Callable[[str, Call], list[NDArray[Any]]]  # For inputs that another kernel makes.

    @property
    def wide(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    def noise(self, *shape: int) -> In:
        return In(self.random.standard_normal(shape), self.dtype)


Case = Callable[[Bench], Iterator[Call]]


def known(values: ArrayLike, dtype: str) -> Out:
    return Out(np.shape(values), dtype, values)


def encode(values: ArrayLike, dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":  # NumPy lacks it. It is the upper half of a float32.
        return (np.array(values, np.float32, order="C").view(np.uint32) >> 16).astype(np.uint16)
    return np.array(values, dtype, order="C")


def decode(stored: NDArray[Any], dtype: str) -> NDArray[Any]:
    return (stored.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else stored


def _initial(arg: In | Out | InOut | Scratch) -> NDArray[Any]:
    if isinstance(arg, In | InOut):
        return encode(arg.values, arg.dtype)
    poison = np.nan if "float" in arg.dtype else np.iinfo(arg.dtype).max
    return encode(np.full(arg.shape, poison), arg.dtype)


def run(binary: ModuleType, device: int, kernel: str, call: Call) -> list[NDArray[Any]]:
    """Returns the outputs. They start poisoned, so a kernel that does nothing cannot pass."""
    context = (device, 0, 2)
    addresses: list[int] = []
    outputs = []
    raw: dict[str, object] = {}

    def uploaded(host: NDArray[Any], dtype: str) -> tuple[int, int, tuple[int, ...]]:
        addresses.append(address := binary.allocate(context, host.nbytes))
        binary.upload(context, address, host.ctypes.data, host.nbytes)
        return address, DTYPES.index(dtype), host.shape

    def workspace(_: None, size: int) -> tuple[int, int, tuple[int, ...]]:
        return uploaded(np.full(size, poisoning.BYTE, np.uint8), "uint8")

    try:
        for name, arg in call.items():
            if not isinstance(arg, In | Out | InOut | Scratch):
                raw[name] = arg
                continue
            raw[name] = array = uploaded(host := _initial(arg), arg.dtype)
            if isinstance(arg, Out | InOut):
                outputs.append((host, array[0], arg.dtype))
        getattr(binary, kernel)(context, raw, workspace)
        for host, address, _ in outputs:
            binary.download(context, host.ctypes.data, address, host.nbytes)
    finally:
        for address in addresses:
            binary.release(context, address)
    return [decode(host, dtype) for host, _, dtype in outputs]
