"""The error for code that a graph cannot run, with the line that it is on."""

import inspect
import linecache
import os
from types import FrameType

import numpy as np
import torch

import gridkit

TORCH = os.path.dirname(torch.__file__) + os.sep
GRIDKIT = os.path.dirname(gridkit.__file__) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_PYTHON = os.path.dirname(inspect.__file__) + os.sep
_DROP_INS = {"_minkowski": "MinkowskiEngine", "_torchsparse": "TorchSparse"}

OUTSIDE = "Move that step before or after the function that you give to graphed."


def is_a_programs_file(file: str) -> bool:
    is_pythons = file.startswith(_PYTHON) and "-packages" not in file
    return not is_pythons and not file.startswith((TORCH, GRIDKIT, _NUMPY, "<frozen"))


def is_the_programs(frame: FrameType) -> bool:
    return is_a_programs_file(frame.f_code.co_filename)


def place(frame: FrameType, line: int) -> str:
    file = frame.f_code.co_filename
    return f"{file}, line {line}:\n    {linecache.getline(file, line).strip()}".rstrip(":\n ")


def current_line() -> str:
    """The program's own that is running."""
    frame = inspect.currentframe()
    while frame is not None and not is_the_programs(frame):
        frame = frame.f_back
    return "the function" if frame is None else place(frame, frame.f_lineno)


def _about_a_drop_in() -> str:
    """The program's own line may look harmless, if the step is inside one."""
    frame = inspect.currentframe()
    while frame is not None and not is_the_programs(frame):
        for folder, library in _DROP_INS.items():
            if frame.f_code.co_filename.startswith(os.path.join(GRIDKIT, "compat", folder)):
                return (
                    f"\nThe step is inside the {library} drop-in, of which a graph can run only "
                    "a part. See docs/graphed.md."
                )
        frame = frame.f_back
    return ""


class Refusal(BaseException):
    """No `except Exception` in the function can hide it. Users get a RuntimeError."""

    def __init__(self, found: str, advice: str = OUTSIDE, where: str = "") -> None:
        super().__init__(
            f"graphed: expected code that one graph can run for any number of rows, found {found}, "
            f"in {where or current_line()}\n{advice}{_about_a_drop_in()}"
        )
