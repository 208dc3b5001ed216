"""Notes what a project's own code looks at during a build, on which a kept wheel depends."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from gridkit.extensions.hook.request import Note, Request

_STDLIB = (sysconfig.get_path("stdlib"), "<frozen")
_GRIDKIT = str(Path(__file__).parents[2])
# Their answers follow from what is in a wheel's key. What any other program reads is not known.
_HARMLESS = re.compile(
    r"\S*(nvcc|cc|\+\+) +(-V|-v|--version|-dump\w*version)|git +(rev-parse|describe)( +[\w=-]+)*"
)


def _is_installed(path: str) -> bool:
    return "-packages/" in path + "/" or path.startswith((*_STDLIB, _GRIDKIT))


def _is_by_the_project() -> bool:
    """Directly or through the standard library, and not by setuptools, torch or pip."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if "-packages/" in file or not file.startswith((*_STDLIB, __file__)):
            return not _is_installed(file) and not file.endswith("sitecustomize.py")
        frame = frame.f_back
    return False


class _Reads:
    def __init__(self, request: Request, sources: str) -> None:
        self._request, self._sources = request, sources
        self._seen: set[str] = set()

    def look(self, given: object) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(given))
        with contextlib.suppress(ValueError):  # A module's bytecode stands for its source.
            path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        if path in self._seen:
            return
        if path.startswith(self._sources) or (not _is_installed(path) and _is_by_the_project()):
            self._seen.add(path)
            self._request.note(Note.OPENED, path)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self.look(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            if "importlib" not in sys._getframe(1).f_code.co_filename:  # It lists all the path.
                self.look(arguments[0])
        elif event == "urllib.Request":
            self._request.note(Note.DOUBT, "it downloads")
        elif event in ("os.system", "subprocess.Popen") and _is_by_the_project():
            words = arguments[event != "os.system"]
            words = [words] if isinstance(words, str | bytes | os.PathLike) else words
            command = " ".join(map(os.fsdecode, words)).removeprefix("/bin/sh -c ")
            if not _HARMLESS.fullmatch(command):
                self._request.note(Note.DOUBT, f"it runs {command.partition(' ')[0]}")

    def watched(self, test: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(test)
        def ask(*args: Any, **options: Any) -> bool:
            self.look(args[0] if args else None)
            return test(*args, **options)

        return ask


def watch(request: Request, sources: str) -> None:
    reads = _Reads(request, sources)
    sys.addaudithook(reads.hear)
    # Python has no event for asking whether a file exists.
    tests = {os.path: ("exists", "isfile", "isdir"), Path: ("exists", "is_file", "is_dir")}
    for owner, names in tests.items():
        for name in names:
            setattr(owner, name, reads.watched(getattr(owner, name)))
