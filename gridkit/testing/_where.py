"""The line of the user's program that is running."""

import contextlib
import linecache
import os
import sys
import threading
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__)
_GRIDKIT = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (_TORCH + os.sep, _GRIDKIT + os.sep, contextlib.__file__, "<frozen")


def describe(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".rstrip(": ")


def users_line() -> str:
    # A backward pass on a GPU runs on a thread of its own, which the main thread waits for.
    main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frame: FrameType | None
    for frame in (sys._getframe(), main_frame):
        while frame is not None:
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                return describe(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
    return "an unknown line"
