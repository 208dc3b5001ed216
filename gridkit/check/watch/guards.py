"""Sees which tensors the Python around a kernel has made contiguous, or asked for their layout.

A kernel that ignores strides is sound behind such a guard, so its layout must not be varied.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridkit.testing import _where
from gridkit.testing._call import is_plain


class _Mark(NamedTuple):
    calls: int  # Of extensions, before it.
    frame: tuple[int, CodeType]  # The frame itself would keep its tensors alive.
    strides: tuple[int, ...]


_marks: "weakref.WeakKeyDictionary[object, _Mark]" = weakref.WeakKeyDictionary()
_strides = Tensor.stride
_calls = 0


def _marking(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def mark(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result, frame = method(self, *args, **kwargs), sys._getframe(1)
        x = result if isinstance(result, Tensor) else self
        if not _where.is_torch_or_ours(frame) and is_plain(x) and torch._C._has_storage(x):
            _marks[x.untyped_storage()] = _Mark(_calls, (id(frame), frame.f_code), _strides(x))
        return result

    return mark


def install() -> None:
    for name in ("contiguous", "is_contiguous", "stride"):
        setattr(Tensor, name, _marking(getattr(Tensor, name)))


def after_a_call() -> None:
    global _calls
    _calls += 1


def is_guarded(x: Tensor) -> bool:
    """By a function that is still running, or on the way from the last extension to this one."""
    mark = _marks.get(x.untyped_storage())
    if mark is None or not (x.is_contiguous() or _strides(x) == mark.strides):
        return False
    running = ((id(frame), frame.f_code) for frame in _where.frames())
    return mark.calls == _calls or mark.frame in running
