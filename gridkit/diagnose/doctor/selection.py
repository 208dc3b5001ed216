"""Reads the binaries that were found, and picks those that are worth a verdict."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gridkit.base.findings import FindingError, Severity
from gridkit.diagnose.doctor import binaries, modules, platforms
from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.loader import Loader
from gridkit.diagnose.doctor.search import Candidate, Found, as_path
from gridkit.system.python.interpreter import Python

# torchaudio and torchvision work without these, which need libraries that they do not ship.
_OPTIONAL_BACK_END = re.compile(r"(lib|_)(torio|torchaudio)_(ffmpeg\d*|sox)|video_reader")
_NUMBERED = re.compile(r"(?<=[a-z])\d+$")


def _is_script(path: Path) -> bool:
    """Linker scripts such as libc.so are text under a library's name."""
    try:
        with open(path, "rb") as file:
            return file.read(16).lstrip().startswith((b"/*", b"INPUT", b"GROUP", b"OUTPUT_FORMAT"))
    except OSError:
        return False


def _read(found: Found, loader: Loader, python: Python) -> Iterator[Binary]:
    for source in found.candidates.values():
        try:
            binary = binaries.read(source)
        except FindingError as error:
            if not (source.path.is_file() and _is_script(source.path)):
                found.damaged.add(source)
                severity = Severity.ERROR if source.in_use else Severity.NOTE
                found.findings += (
                    replace(f, subject=source.shown, severity=severity) for f in error.findings
                )
            continue
        misfit = found.misfits.get(source.archive) if source.archive else None
        if not (misfit or binary.misfit or source.is_gridkits):
            misfit = platforms.of_binary(source.path.name, binary.linkage, python, loader.program)
        yield replace(binary, misfit=misfit or binary.misfit)


def _top_folder(source: Candidate) -> Path | None:
    """That of the Python package in which it lies."""
    top = None
    for folder in source.path.parents:
        if os.path.isfile(folder / "__init__.py"):
            top = folder
        elif top or folder.name.endswith("-packages"):
            break
    return top


def _is_required(source: Candidate) -> bool | None:
    """Whether its package's Python files need it. None if they never import it by name."""
    top = _top_folder(source)
    uses = modules.uses_of(source.path, top) if top else []
    return any(use.required for use in uses) if uses else None


class _Package:
    """The binaries of one owner."""

    def __init__(self, members: list[Binary], found: Found, loader: Loader) -> None:
        self._members, self._found, self._loader = members, found, loader
        self._fitting = [binary.source.path for binary in members if not binary.misfit]

    def _is_named(self, source: Candidate) -> bool:
        """As a file or as a module. It is then judged even without CUDA or torch in it."""
        real = Path(os.path.realpath(source.path))
        for argument, paths in self._found.named.items():
            is_module = argument.rpartition(".")[2] == modules.stem(source.path) and real in paths
            if is_module or as_path(argument).resolve() == real:
                return True
        return False

    def _has_fitting_twin(self, path: Path) -> bool:
        """A folder that was built in place may hold one module for several Pythons."""
        twins = (other for other in self._fitting if other.parent == path.parent)
        return any(modules.stem(other) == modules.stem(path) for other in twins)

    def _resolve(self, binary: Binary) -> Binary:
        siblings = self._fitting if binary.source.package else []
        resolved = binaries.resolve(binary, self._loader, siblings)
        top = None if resolved.loads else _top_folder(binary.source)
        # Where only a part of a package was named, the rest may have what that lacks.
        rest = filter(modules.is_binary, modules.files_below(top)) if top else ()
        if unseen := [path for path in rest if path not in siblings]:
            return binaries.resolve(binary, self._loader, [*siblings, *unseen])
        return resolved

    def _pick_misfit(self, binary: Binary) -> Binary | None:
        source = binary.source
        if source.archive in self._found.misfits:
            return binary if binary.is_extension else None
        if self._has_fitting_twin(source.path):
            unused = replace(binary, source=replace(source, in_use=False))
            return unused if binary.is_extension else None
        if binary.is_extension or self._is_named(source):
            return binary
        if binary.linkage.machine and not self._found.named:
            return None
        # Some packages bundle binaries for every system.
        required = _is_required(source)
        if required or (required is None and not self._fitting):
            return binary
        return None if self._fitting else replace(binary, source=replace(source, in_use=False))

    def _pick(self, binary: Binary) -> Binary | None:
        source = binary.source
        if binary.misfit:
            return self._pick_misfit(binary)
        is_named = self._is_named(source)
        if binary.is_extension or is_named:
            resolved = self._resolve(binary)
            if not is_named and _OPTIONAL_BACK_END.fullmatch(modules.stem(source.path)):
                return replace(resolved, source=replace(source, in_use=False))
            return resolved
        if source not in self._found.imported or not self._loader.is_module(source.path):
            return None
        resolved = self._resolve(binary)
        if resolved.loads:
            return None
        return replace(resolved, source=replace(source, in_use=_is_required(source) is not False))

    def picked(self) -> list[Binary]:
        picked = list(filter(None, map(self._pick, self._members)))

        def family(binary: Binary) -> Path:
            path = binary.source.path
            return path.parent / _NUMBERED.sub("", modules.stem(path))

        # Libraries that differ only in a number are for different versions of another library.
        served = {family(binary) for binary in picked if binary.loads}
        for index, binary in enumerate(picked):
            lacks_library = binary.closure and binary.closure.missing
            is_library = binary.source.path.name.startswith("lib")
            if lacks_library and is_library and family(binary) in served:
                picked[index] = replace(binary, source=replace(binary.source, in_use=False))
        return picked


def select(found: Found, loader: Loader, python: Python) -> list[Binary]:
    owners: dict[object, list[Binary]] = {}
    for binary in _read(found, loader, python):
        owners.setdefault(binary.source.owner, []).append(binary)
    return [b for members in owners.values() for b in _Package(members, found, loader).picked()]
