"""Finds needed libraries as the dynamic loader would, without loading any."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gridkit.base import process
from gridkit.base.findings import FindingError
from gridkit.system.binary import elf
from gridkit.system.binary.elf import Linkage
from gridkit.system.python.interpreter import Python

_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
_PLACES_FOR_COPIES = ("usr/local/cuda*/lib64", "opt/cuda*/lib64", "usr/local/lib")
# The driver installs these, so a login node or an image has none.
DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+|nvcuvid)\.so")


@dataclass(frozen=True)
class Missing:
    name: str
    wanted_by: Path
    copy: Path | None  # Where the loader does not look.


@dataclass(frozen=True)
class TooOld:
    version: str
    wanted_by: Path
    library: Path
    offered: frozenset[str]


@dataclass
class Closure:
    loaded: dict[str, Path] = field(default_factory=dict)  # By each name that it answers to.
    missing: list[Missing] = field(default_factory=list)
    too_old: list[TooOld] = field(default_factory=list)


class Loader:
    def __init__(self, python: Python, env: Mapping[str, str]) -> None:
        self._python = python
        self._linkages: dict[Path, Linkage | None] = {}
        self._exports: dict[Path, frozenset[int]] = {}
        self._library_path = [
            Path(p) for p in re.split("[:;]", env.get("LD_LIBRARY_PATH", "")) if p
        ]
        # torch looks here by itself where its own search path misses NVIDIA's wheels.
        self.nvidia_folders = [p for site in python.sites for p in site.glob("nvidia/*/lib")]
        program = Path(os.path.realpath(python.executable))
        self.program = self.linkage(program)
        self._program_rpath = self._rpath(program)
        self.with_python = self.load([program], Closure())
        self.with_torch = self._import_torch()

    def _import_torch(self) -> Closure:
        folder = self._python.torch_folder
        if folder is None:
            return self.with_python
        roots = [folder / "lib/libtorch_global_deps.so", *folder.glob("_C.*so")]
        roots += [folder / "lib/libtorch_python.so", folder / "lib/libtorch.so"]
        return self.load(filter(Path.is_file, roots), self.with_python, self.nvidia_folders)

    def linkage(self, path: Path) -> Linkage | None:
        if path not in self._linkages:
            try:
                with elf.opened(path) as file:
                    self._linkages[path] = file.linkage()
            except FindingError:
                self._linkages[path] = None
        return self._linkages[path]

    def exports(self, path: Path) -> frozenset[int]:
        """Hashes of the names, which take a fraction of their memory."""
        if path not in self._exports:
            try:
                with elf.opened(path) as file:
                    self._exports[path] = frozenset(map(hash, file.symbols(defined=True)))
            except FindingError:
                self._exports[path] = frozenset()
        return self._exports[path]

    def is_module(self, path: Path) -> bool:
        """Whether Python can import it. Any other binary is a library."""
        return hash(b"PyInit_" + os.fsencode(path.name.partition(".")[0])) in self.exports(path)

    @functools.cached_property
    def _system(self) -> dict[str, list[Path]]:
        listed = process.run(["sh", "-c", "PATH=$PATH:/sbin:/usr/sbin exec ldconfig -p"], 10).output
        found: dict[str, list[Path]] = {}
        for name, path in re.findall(r"^\s+(\S+) \(.*\) => (.+)$", listed, re.MULTILINE):
            found.setdefault(name, []).append(Path(path))
        return found

    def _expand(self, entries: Iterable[str], owner: Path, root: Path | None) -> list[Path]:
        """For a wheel unpacked in `root`, also where it would be if it were installed."""
        origins = [owner.parent]
        if root is not None and root in owner.parents:
            origins += [site / owner.parent.relative_to(root) for site in self._python.sites]
        folders = []
        for entry in entries:
            template = entry.replace("${ORIGIN}", "$ORIGIN")
            folders += [template.replace("$ORIGIN", str(origin)) for origin in origins]
        return [Path(os.path.normpath(folder)) for folder in dict.fromkeys(folders)]

    def _rpath(self, path: Path, root: Path | None = None) -> list[Path]:
        linkage = self.linkage(path)
        if linkage is None or linkage.runpath:  # The loader ignores an RPATH beside a RUNPATH.
            return []
        return self._expand(linkage.rpath, path, root)

    def _first(self, paths: Iterable[Path], machine: str) -> Path | None:
        for path in filter(os.path.isfile, paths):
            if (linkage := self.linkage(path)) and linkage.machine == machine:
                return path
        return None

    def _places(self, name: str, folders: Iterable[Path]) -> Iterator[Path]:
        yield from (folder / name for folder in folders)
        yield from self._system.get(name, ())
        yield from (Path(folder, name) for folder in _DEFAULT_FOLDERS)

    @functools.cached_property
    def _other_folders(self) -> list[Path]:
        folders = [self._python.executable.parent.parent / "lib"]
        for site in self._python.sites:
            for pattern in ("nvidia/*/lib", "*/lib", "*.libs"):
                folders += site.glob(pattern)
        for pattern in _PLACES_FOR_COPIES:
            folders += Path("/").glob(pattern)
        return folders

    def load(
        self,
        roots: Iterable[Path],
        before: Closure,
        last_resort: Sequence[Path] = (),
        unpacked: Path | None = None,
    ) -> Closure:
        """What loading these adds to a process. The result lists only the new faults."""
        closure = Closure(dict(before.loaded))
        # Each file comes with the RPATH of those that led to it. The queue grows as it is read.
        queue = [(root, self._program_rpath) for root in roots]
        for path, inherited in queue:
            if (linkage := self.linkage(path)) is None:
                continue
            closure.loaded.setdefault(linkage.soname or path.name, path)
            rpath = [*self._rpath(path, unpacked), *inherited]
            runpath = self._expand(linkage.runpath, path, unpacked)
            folders = [*([] if runpath else rpath), *self._library_path, *runpath]
            for name in linkage.needed:
                if name in closure.loaded:
                    continue
                places = [*self._places(name, folders), *(folder / name for folder in last_resort)]
                if found := self._first(places, linkage.machine):
                    closure.loaded[name] = found
                    queue.append((found, rpath))
                    continue
                is_reported = any(gap.name == name for gap in closure.missing)
                if not is_reported and not DRIVER_LIBRARY.match(name):
                    copy = self._first((f / name for f in self._other_folders), linkage.machine)
                    closure.missing.append(Missing(name, path, copy))
            closure.too_old += self._too_old(path, linkage, closure)
        return closure

    def _too_old(self, path: Path, linkage: Linkage, closure: Closure) -> Iterator[TooOld]:
        for name, version in linkage.versions_needed:
            library = closure.loaded.get(name)
            provider = self.linkage(library) if library else None
            offered = provider.versions_defined if provider else frozenset()
            # The loader accepts a library that has no versions at all.
            if library and offered and version not in offered:
                yield TooOld(version, path, library, offered)
