"""The names by which a cure speaks of arguments and places."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable
from types import FrameType
from typing import Any

from gridkit.testing import _where
from gridkit.testing._parcel import INSTALLED


def callers() -> tuple[FrameType, FrameType]:
    """The frame that makes the call, and the nearest one that is the user's own."""
    frames = list(_where.frames())
    theirs = [frame for frame in frames if not _where.is_torch_or_ours(frame)] or frames
    own = (frame for frame in theirs if not frame.f_code.co_filename.startswith(INSTALLED))
    return theirs[0], next(own, theirs[0])


def place_of(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return ""
    first = code.co_firstlineno  # That of a decorator.
    lines = enumerate(linecache.getlines(code.co_filename)[first - 1 :], first)
    return f"{code.co_filename}:{next((n for n, line in lines if 'def ' in line), first)}"


def parameters(function: Callable[..., Any], after_context: bool) -> list[str]:
    """Up to the first that is not a plain one."""
    try:
        found = list(inspect.signature(function).parameters.values())[after_context:]
    except (TypeError, ValueError):
        return []
    return [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@functools.cache
def as_written(file: str, line: int, count: int) -> list[str]:
    """The arguments of the call on that line, if only one there has so many."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return []
    calls = [
        node.args
        for node in nodes
        if isinstance(node, ast.Call) and node.lineno == line and len(node.args) == count
    ]
    if len(calls) != 1 or any(isinstance(argument, ast.Starred) for argument in calls[0]):
        return []
    return list(map(ast.unparse, calls[0]))
