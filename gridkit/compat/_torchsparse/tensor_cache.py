"""What the tensors of TorchSparse 2.1 share."""

from enum import Enum
from typing import Any


class TensorCache:
    """Models also keep attributes of their own here."""

    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}  # For each stride, the coordinates and the spatial range.
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}


class TensorCacheMode(Enum):
    SEPARATE_TENSOR_CACHE = 0
    GLOBAL_TENSOR_CACHE = 1


_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
_global_cache: TensorCache | None = None


def get_tensor_cache_mode() -> TensorCacheMode:
    return _mode


def set_tensor_cache_mode(mode: TensorCacheMode) -> None:
    global _mode
    if not isinstance(mode, TensorCacheMode):
        raise TypeError(f"set_tensor_cache_mode: expected a TensorCacheMode, found {mode!r}.")
    _mode = mode


def get_global_tensor_cache() -> TensorCache | None:
    return _global_cache


def set_global_tensor_cache(tensor_cache: TensorCache | None) -> None:
    global _global_cache
    _global_cache = tensor_cache


def clear_global_tensor_cache() -> None:
    set_global_tensor_cache(None)


def for_new_tensor() -> TensorCache:
    global _global_cache
    if _mode is TensorCacheMode.SEPARATE_TENSOR_CACHE:
        return TensorCache()
    if _global_cache is None:
        _global_cache = TensorCache()
    return _global_cache
