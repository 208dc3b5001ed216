"""The line of the user's program that is running."""

import contextlib
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__)
_GRIDKIT = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (_TORCH + os.sep, _GRIDKIT + os.sep, contextlib.__file__, "<frozen")


def describe(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".rstrip(": ")


def is_torch_or_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
    # A backward pass on a GPU runs on a thread of its own, which the main thread waits for.
    if threading.current_thread() is not threading.main_thread():
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None:
            yield frame
            frame = frame.f_back


def users_line() -> str:
    for frame in frames():
        if not is_torch_or_ours(frame):
            return describe(frame.f_code.co_filename, frame.f_lineno)
    return "an unknown line"
