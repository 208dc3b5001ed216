"""Tells whether a project's sources are those that were built."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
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


def _of_files(files: Mapping[str, Path]) -> str:
    digests = [(name, _of_file(files[name])) for name in sorted(files)]
    return hashlib.sha256(ascii(digests).encode()).hexdigest()[:32]


def of(source: Path, added: Mapping[Path, Path] | None = None) -> str:
    """Of a folder or an archive. `added` are files that it is about to get, and their contents."""
    if not source.is_dir():
        return _of_files({source.name: source})
    files = {name: source / name for name in _usual_files(source)}
    for path, content in (added or {}).items():
        if _SOURCE.fullmatch(path.name):
            files[os.path.relpath(path, source)] = content
    return _of_files(files)
