"""The error for code that a graph cannot run, with the line that it is on."""

import inspect
import linecache
import os
from types import FrameType

import torch

import gridkit

TORCH = os.path.dirname(torch.__file__) + os.sep
GRIDKIT = os.path.dirname(gridkit.__file__) + os.sep

OUTSIDE = "Move that step before or after the function that you give to graphed."


def is_the_programs(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith((TORCH, GRIDKIT, "<frozen"))


def place(frame: FrameType, line: int) -> str:
    file = frame.f_code.co_filename
    return f"{file}, line {line}:\n    {linecache.getline(file, line).strip()}".rstrip(":\n ")


def current_line() -> str:
    """The program's own that is running."""
    frame = inspect.currentframe()
    while frame is not None and not is_the_programs(frame):
        frame = frame.f_back
    return "the function" if frame is None else place(frame, frame.f_lineno)


class Refusal(BaseException):
    """No `except Exception` in the function can hide it. Users get a RuntimeError."""

    def __init__(self, found: str, advice: str = OUTSIDE, where: str = "") -> None:
        super().__init__(
            f"graphed: expected code that one graph can run for any number of rows, found {found}, "
            f"in {where or current_line()}\n{advice}"
        )
