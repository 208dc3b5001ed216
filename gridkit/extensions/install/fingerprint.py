"""Tells whether a project's sources are those that were built."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gridkit.extensions.install import sources

# Not every file: a checkout also collects data, logs and checkpoints.
_SOURCE = re.compile(
    r".*\.(c|cc|cpp|cxx|c\+\+|cu|cuh|h|hh|hpp|hxx|inl|inc|py|pyx|pxd|toml|cmake|in|rs)"
    r"|CMakeLists\.txt|Makefile|setup\.cfg|meson\.build"
)


def _usual_files(project: Path) -> set[str]:
    found = (path for path in sources.files(project) if _SOURCE.fullmatch(path.name))
    return {str(path.relative_to(project)) for path in found}


def other_inputs(project: Path, read: Iterable[str]) -> tuple[str, ...]:
    """Of the files that compilers read, those that `of` would miss, such as ../common.h."""
    missed = set(read) - _usual_files(project)
    return tuple(sorted(name for name in missed if os.path.isfile(project / name)))


def _of_file(path: Path) -> bytes:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return b""


def _of_files(project: Path, names: Iterable[str]) -> str:
    digests = [(name, _of_file(project / name)) for name in sorted(names)]
    return hashlib.sha256(ascii(digests).encode()).hexdigest()[:32]


def of(source: Path) -> str:
    """Of a folder or an archive."""
    if source.is_dir():
        return _of_files(source, _usual_files(source))
    return _of_files(source.parent, [source.name])
