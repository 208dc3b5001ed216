"""Finds the files to examine: all in an environment, or those that the arguments name."""

import contextlib
import csv
import difflib
import importlib.metadata
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlparse

from gridkit.diagnose.doctor import wheels
from gridkit.errors import Code, Finding, UsageError
from gridkit.toolchain.python import Python

JIT_CACHE = "torch_extensions"

_ARCHIVES = (".whl", ".egg", ".zip")
_MOST_FILES = 300_000  # An editable project may keep its data set beside its sources.


@dataclass(frozen=True)
class Candidate:
    path: Path
    shown: str  # For a member of an archive, the archive's path and then its own.
    package: str | None = None
    root: Path | None = None  # The folder that stands for site-packages, if it was unpacked.
    in_use: bool = True  # False in the cache of another Python or CUDA.


@dataclass
class Found:
    candidates: dict[Path, Candidate] = field(default_factory=dict)  # By real path.
    locks: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    named: dict[str, list[Path]] = field(default_factory=dict)  # What each argument led to.


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(frozen=True)
class _Project:
    name: str
    binaries: list[Path]
    editable: Path | None
    imports: list[str]


def _projects(sites: Sequence[Path]) -> Iterator[_Project]:
    for site in sites:
        for entry in sorted(path.name for path in site.glob("*-info")):
            if not entry.endswith((".dist-info", ".egg-info")):
                continue
            metadata = importlib.metadata.PathDistribution(site / entry)
            binaries, editable, imports = [], None, []
            name = Path(entry).stem.partition("-")[0]
            # Damaged metadata only costs the names: the walk finds the files anyway.
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, csv.Error):
                lines = (n for n in (metadata.read_text("RECORD") or "").splitlines() if ".so" in n)
                names = (row[0] for row in csv.reader(lines))
                binaries = [site / n for n in names if wheels.SHARED_OBJECT.fullmatch(n)]
                name = metadata.metadata["Name"] or name
                imports = (metadata.read_text("top_level.txt") or "").split()
                origin = json.loads(metadata.read_text("direct_url.json") or "{}")
                if origin.get("dir_info", {}).get("editable"):
                    editable = Path(unquote(urlparse(origin["url"]).path))
            if entry.endswith(".egg-info") and not site.name.endswith("-packages"):
                editable = site
            yield _Project(name, binaries, editable, imports)


class Search:
    def __init__(self, python: Python, scratch: Path, env: Mapping[str, str]) -> None:
        self._python, self._scratch, self._env = python, scratch, env
        self._projects = list(_projects(python.sites))
        self._owners = {path: p.name for p in self._projects for path in p.binaries}
        self.found = Found()

    def _package_of(self, path: Path) -> str | None:
        if path in self._owners:
            return self._owners[path]
        site = next((s for s in self._python.sites if s in path.parents), None)
        if site is None:
            return None
        top = site.name if site.suffix == ".egg" else path.relative_to(site).parts[0]
        return re.split(r"[-.]", top)[0]

    def _add(self, candidate: Candidate) -> Path:
        real = Path(os.path.realpath(candidate.path))
        self.found.candidates.setdefault(real, candidate)
        return real

    def _file(self, path: Path, package: str | None = None, in_use: bool = True) -> list[Path]:
        if path.suffix not in _ARCHIVES or not path.is_file():
            owner = package or self._package_of(path)
            return [self._add(Candidate(path, str(path), owner, None, in_use))]
        root, added = Path(tempfile.mkdtemp(dir=self._scratch)), []
        for item in wheels.unpack(path, root):
            if isinstance(item, Finding):
                self.found.findings.append(item)
            else:
                shown = str(path / item.relative_to(root))
                added.append(self._add(Candidate(item, shown, path.stem.partition("-")[0], root)))
        return added

    def _walk(self, top: Path, skip: Sequence[str] = (), cache: bool = False) -> Iterator[Path]:
        """The binaries and archives below a folder. It notes the locks of builds on its way."""
        seen = 0
        for folder, folders, files in os.walk(top):
            folders[:] = sorted(n for n in folders if n not in skip and not n.startswith("."))
            if skip and folder != str(top) and "pyvenv.cfg" in files:
                folders.clear()
            if "lock" in files and (cache or "build.ninja" in files or JIT_CACHE in folder):
                self.found.locks.append(Path(folder, "lock"))
            for name in sorted(files):
                if name.endswith(_ARCHIVES[:2]) or (
                    ".so" in name and wheels.SHARED_OBJECT.fullmatch(name)
                ):
                    yield Path(folder, name)
            if (seen := seen + len(files) + 1) > _MOST_FILES:
                message = f"only its first {_MOST_FILES:,} files were searched."
                fix = "Name the folder that holds the extension."
                self.found.findings.append(Finding.note(Code.UNREADABLE, str(top), message, fix))
                return

    def _installed(self, top: Path, package: str | None = None) -> list[Path]:
        """Leaves out what Python would not import, and NVIDIA's own libraries."""
        if top.is_file():
            return self._file(top)
        paths = self._walk(top, ("__pycache__", "build", "dist", "nvidia", "site-packages"))
        return [real for p in paths if p.suffix not in _ARCHIVES for real in self._file(p, package)]

    def _project(self, project: _Project) -> list[Path]:
        added = [real for path in project.binaries if path.exists() for real in self._file(path)]
        return added + (self._installed(project.editable, project.name) if project.editable else [])

    def _jit_cache(self) -> None:
        home = self._env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        cache = Path(self._env.get("TORCH_EXTENSIONS_DIR") or Path(home, JIT_CACHE))
        torch, python = self._python.torch, self._python.version
        cuda = f"cu{torch.cuda.major}{torch.cuda.minor}" if torch and torch.cuda else "cpu"
        for path in self._walk(cache, cache=True):
            first = path.relative_to(cache).parts[0]
            tag = re.fullmatch(r"py(\d+)\D*_(\w+)", first)
            ours = not tag or tag.groups() == (f"{python.major}{python.minor}", cuda)
            self._file(path, JIT_CACHE, ours)

    def everything(self) -> Found:
        for project in self._projects:
            if project.editable:
                self._project(project)
        for site in self._python.sites:
            self._installed(site)
        self._jit_cache()
        return self.found

    def _package(self, name: str) -> list[Path]:
        """By its distribution's name, or by the name that is imported."""
        projects = [p for p in self._projects if _normal(p.name) == _normal(name)]
        if projects and (added := self._project(projects[0])):
            return added
        for site in self._python.sites:
            if site.suffix == ".egg" and _normal(site.name.partition("-")[0]) == _normal(name):
                return self._installed(site)
            if all(part.isidentifier() for part in name.split(".")):
                base = site.joinpath(*name.split("."))
                if paths := [*filter(Path.is_dir, [base]), *base.parent.glob(f"{base.name}.*so")]:
                    added = [real for path in paths for real in self._installed(path)]
                    break
        else:
            added, paths = [], []
        # Its binaries may be in another top-level package of the same distribution.
        projects += [p for p in self._projects if name in p.imports]
        if paths or projects:
            return added or [real for project in projects for real in self._project(project)]
        close = difflib.get_close_matches(
            _normal(name), [_normal(p.name) for p in self._projects], 1
        )
        message = (
            f"expected a file, a folder or a package of {self._python.executable}, found none."
        )
        fix = f"Did you mean {close[0]}?" if close else "Check the name, or give --python."
        raise UsageError(Finding.error(Code.SETTING, name, message, fix))

    def named(self, arguments: Sequence[str]) -> Found:
        for argument in arguments:
            path = Path(os.path.abspath(os.path.expanduser(argument)))
            # Beside a checkout of a package, its bare name still means what is installed.
            installed = any(argument in (p.name, *p.imports) for p in self._projects)
            if argument and os.path.isdir(path) and not installed:
                added = [real for file in self._walk(path) for real in self._file(file)]
            elif os.path.lexists(path) and not os.path.isdir(path):
                added = self._file(path)
            else:
                added = self._package(argument)
            self.found.named[argument] = added
        return self.found
