"""Looks into a program's Python values, and compares them."""

import collections
import contextlib
import enum
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ARRAYS = Tensor, np.ndarray, bytearray
SEQUENCES = list, tuple, set, frozenset, collections.deque
_PLAIN = (
    *(int, float, complex, str, bytes, range, type(None), enum.Enum, np.generic),
    *(torch.dtype, torch.device),
)
_DEEPEST = 8  # Values may hold themselves.


def is_plain(value: object) -> bool:
    return issubclass(type(value), _PLAIN)


def attributes_of(value: object) -> dict[str, Any] | None:
    """Without asking a `__getattr__`, which may answer anything."""
    with contextlib.suppress(AttributeError):
        table = object.__getattribute__(value, "__dict__")
        return table if isinstance(table, dict) else None
    return None


def slots_of(kind: type) -> list[str]:
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    entries = (entry for table in tables for entry in table.items())
    return [key for key, one in entries if isinstance(one, types.MemberDescriptorType)]


def contents(array: Any) -> object:
    """Of an array on the host. torch's count of changes misses those through NumPy or `.data`."""
    if isinstance(array, bytearray):
        return bytes(array)
    if isinstance(array, np.ndarray):
        return array.dtype, array.shape, array.tobytes()
    if type(array) not in (Tensor, nn.Parameter) or not array.is_cpu:
        return None
    is_large_weight = isinstance(array, nn.Parameter) and array.numel() > 4096
    if is_large_weight or array.layout != torch.strided or array.is_quantized:
        return array.is_inference() or array._version  # As in a part that stayed on the CPU.
    try:
        return contents(array.numpy(force=True))
    except TypeError:  # NumPy lacks the dtype.
        return array.dtype, repr(array.tolist())


def are_alike(
    old: Any, new: Any, on_gpu: Callable[[Tensor, Tensor], bool] | None = None, depth: int = 0
) -> bool:
    """Whether they are equal numbers, or containers of those and of the very same objects.

    `on_gpu` is for values that each call makes anew. Objects then count by what they hold, and it
    compares the tensors on a GPU.
    """
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if is_plain(old):
        return bool(old == new and old != 0) or repr(old) == repr(new)  # -0.0 is not 0.0.
    if depth > _DEEPEST:
        return on_gpu is not None
    if isinstance(old, dict):
        return are_alike(list(old.items()), list(new.items()), on_gpu, depth)
    if isinstance(old, SEQUENCES):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(are_alike(*two, on_gpu, depth + 1) for two in pairs)
    if on_gpu is None:
        return False
    if isinstance(old, Tensor) and (old.is_cuda or new.is_cuda):
        return old.device == new.device and on_gpu(old, new)
    if isinstance(old, ARRAYS):
        return contents(old) == contents(new)
    if isinstance(old, types.FunctionType):
        return old.__code__ is new.__code__
    slots = slots_of(type(old))
    if attributes_of(old) is None and not slots:
        return old.__eq__(new) is not False  # NotImplemented, if it has no value to compare.
    held = ([attributes_of(one), *(getattr(one, key, None) for key in slots)] for one in (old, new))
    return are_alike(next(held), next(held), on_gpu, depth + 1)
