"""Finds the files to examine: all in an environment, or those that the arguments name."""

import contextlib
import csv
import difflib
import importlib.metadata
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlparse

from packaging.utils import canonicalize_name

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.build.record import PACKAGE
from gridkit.diagnose.doctor import platforms, wheels
from gridkit.diagnose.doctor.absent import Absence
from gridkit.diagnose.doctor.inquiry import Inquiry
from gridkit.diagnose.doctor.platforms import Misfit
from gridkit.system.python import projects
from gridkit.system.python.interpreter import Python

JIT_CACHE = "torch_extensions"

_PACKAGES = (".whl", ".egg")
_ARCHIVES = (*_PACKAGES, ".zip")  # A zip file is opened only if it is named.
_NOT_IMPORTED = ("__pycache__", "build", "dist", "nvidia", "site-packages")
_MOST_FILES = 300_000  # An editable project may keep its data set beside its sources.


@dataclass(frozen=True)
class Candidate:
    path: Path
    shown: str  # For a member of an archive, the archive's path and then its own.
    package: str | None = None
    root: Path | None = None  # The folder that stands for site-packages, if it was unpacked.
    in_use: bool = True  # False in the cache of another Python or CUDA.
    is_jit_build: bool = False
    is_rebuild: bool = False  # Made by `gridkit rebuild`.
    archive: Path | None = None

    @property
    def owner(self) -> str:
        """What it is installed or built together with: an archive, a package or a folder."""
        is_packaged = self.package and not (self.is_jit_build or self.is_rebuild)
        return str(self.archive or (self.package if is_packaged else self.path.parent))

    @property
    def is_gridkits(self) -> bool:
        return self.is_rebuild or self.path.parent.name == PACKAGE


@dataclass
class Found:
    candidates: dict[Path, Candidate] = field(default_factory=dict)  # By real path.
    locks: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    named: dict[str, list[Path]] = field(default_factory=dict)  # What each argument led to.
    # What `findings` are about: binaries, and archives or folders that were not read in full.
    damaged: set[Candidate] = field(default_factory=set)
    incomplete: list[Path] = field(default_factory=list)
    imported: set[Candidate] = field(default_factory=set)  # Those of packages that were named.
    absences: dict[str, list[Absence]] = field(default_factory=dict)  # For each argument.
    misfits: dict[Path, Misfit] = field(default_factory=dict)  # Wheels that pip would refuse.
    metadata: dict[Path, str] = field(default_factory=dict)  # Of each archive.


def as_path(argument: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(argument)))


@dataclass(frozen=True)
class _Project:
    name: str
    binaries: list[Path]
    editable: Path | None
    imports: list[str]


def _recorded_binaries(site: Path, record: str) -> list[Path]:
    # Parsing only the likely lines saves time on a package of many thousands of files.
    likely = (line for line in record.splitlines() if ".so" in line or ".pyd" in line)
    names = (row[0] for row in csv.reader(likely))
    return [site / name for name in names if wheels.BINARY.fullmatch(name)]


def _read_project(info: Path) -> _Project:
    """`info` is a dist-info or an egg-info folder."""
    site, metadata = info.parent, importlib.metadata.PathDistribution(info)
    name = info.stem.partition("-")[0]
    binaries, editable, imports = [], None, []
    # Damaged metadata only costs the names: the walk finds the files anyway.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, csv.Error):
        binaries = _recorded_binaries(site, metadata.read_text("RECORD") or "")
        name = metadata.metadata["Name"] or name
        imports = (metadata.read_text("top_level.txt") or "").split()
        origin = json.loads(metadata.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            editable = Path(unquote(urlparse(origin["url"]).path))
    # `setup.py develop` leaves its egg-info among the sources.
    if info.suffix == ".egg-info" and not site.name.endswith("-packages"):
        editable = site
    return _Project(name, binaries, editable, imports)


def _projects(sites: Sequence[Path]) -> Iterator[_Project]:
    for site in sites:
        for info in sorted(site.glob("*-info")):
            if info.suffix in (".dist-info", ".egg-info"):
                yield _read_project(info)


class Search:
    def __init__(self, python: Python, scratch: Path, env: Mapping[str, str]) -> None:
        self._python, self._scratch, self._env = python, scratch, env
        self._projects = list(_projects(python.sites))
        self._owners = {path: p.name for p in self._projects for path in p.binaries}
        self._inquiry = Inquiry(python, env)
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

    def _file(self, path: Path, package: str | None = None) -> list[Path]:
        """Adds a binary or those in an archive. Like its callers, it returns their real paths."""
        if path.suffix in _ARCHIVES and path.is_file():
            return self._archive(path)
        return [self._add(Candidate(path, str(path), package or self._package_of(path)))]

    def _files(self, paths: Iterable[Path], package: str | None = None) -> list[Path]:
        added = []
        for path in paths:
            added += self._file(path, package)
        return added

    def _archive(self, path: Path) -> list[Path]:
        root = Path(tempfile.mkdtemp(dir=self._scratch))
        package = path.stem.partition("-")[0]
        self.found.metadata[path] = wheels.metadata(path)
        if misfit := platforms.of_wheel(path.name, self._python):
            self.found.misfits[path] = misfit
        added = []
        for item in wheels.unpack(path, root):
            if isinstance(item, Finding):
                self.found.findings.append(item)
                self.found.incomplete.append(path)
            else:
                shown = str(path / item.relative_to(root))
                added.append(self._add(Candidate(item, shown, package, root, archive=path)))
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
                is_binary = (".so" in name or ".pyd" in name) and wheels.BINARY.fullmatch(name)
                if is_binary or name.endswith(_PACKAGES):
                    yield Path(folder, name)
            seen += len(files) + 1
            if seen > _MOST_FILES:
                message = f"only its first {_MOST_FILES:,} files were searched."
                fix = "Name the folder that holds the extension."
                self.found.findings.append(Finding.note(Code.UNREADABLE, str(top), message, fix))
                self.found.incomplete.append(top)
                return

    def _installed(self, top: Path, package: str | None = None) -> list[Path]:
        """Leaves out what Python would not import, and NVIDIA's own libraries."""
        if top.is_file():
            return self._file(top, package)
        paths = self._walk(top, skip=_NOT_IMPORTED)
        return self._files((path for path in paths if path.suffix not in _ARCHIVES), package)

    def _project(self, project: _Project) -> list[Path]:
        added = self._files(path for path in project.binaries if path.exists())
        if project.editable:
            added += self._installed(project.editable, project.name)
        return added

    def _jit_cache(self) -> None:
        home = self._env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        cache = Path(self._env.get("TORCH_EXTENSIONS_DIR") or Path(home, JIT_CACHE))
        torch, python = self._python.torch, self._python.version
        cuda = f"cu{torch.cuda.major}{torch.cuda.minor}" if torch and torch.cuda else "cpu"
        for path in self._walk(cache, cache=True):
            if path.suffix in _ARCHIVES and path.is_file():
                self._archive(path)
                continue
            # torch keeps a folder for each Python and CUDA, such as py311_cu124.
            tag = re.fullmatch(r"py(\d+)\D*_(\w+)", path.relative_to(cache).parts[0])
            in_use = not tag or tag.groups() == (f"{python.major}{python.minor}", cuda)
            self._add(Candidate(path, str(path), JIT_CACHE, in_use=in_use, is_jit_build=True))

    def everything(self) -> Found:
        for project in self._projects:
            if project.editable:
                self._project(project)
        for site in self._python.sites:
            self._installed(site)
        self._jit_cache()
        return self.found

    def _distribution(self, name: str) -> list[Path] | None:
        """The binaries of the distribution or the egg of that name, if there is one."""
        wanted = canonicalize_name(name)
        for project in self._projects:
            if canonicalize_name(project.name) == wanted:
                return self._project(project)
        for site in self._python.sites:
            if site.suffix == ".egg" and canonicalize_name(site.name.partition("-")[0]) == wanted:
                return self._installed(site)
        return None

    def _imported(self, place: Path) -> list[Path]:
        if place.suffix in (".py", ".pyc"):
            return []
        editable = (p for p in self._projects if p.editable and p.editable in place.parents)
        owner = None if self._package_of(place) else next((p.name for p in editable), None)
        return self._installed(place, owner)

    def _package(self, name: str, is_a_folder: bool) -> list[Path]:
        """By its distribution's name, or by the name that is imported."""
        answer = self._inquiry.about(name.rstrip("/") if is_a_folder else name)
        self.found.absences[name] = answer.absences
        of_distribution = self._distribution(name)
        added = list(of_distribution or ())
        for place in dict.fromkeys(answer.binaries):
            added += self._imported(place)
        # Its binaries may be in another top-level package of the same distribution.
        providers = [project for project in self._projects if name in project.imports]
        if not added:
            for project in providers:
                added += self._project(project)
        is_known = answer.absences or answer.binaries or providers or of_distribution is not None
        if not is_known and not is_a_folder:
            raise UsageError(self._not_found(name))
        self.found.imported.update(self.found.candidates[path] for path in added)
        return added

    def _folder(self, argument: str) -> list[Path]:
        folder = as_path(argument)
        added = self._files(self._walk(folder))
        held = [Path(self.found.candidates[path].shown) for path in added]
        if argument.rstrip("/").isidentifier():  # It may be a package that is used in place.
            added += self._package(argument, is_a_folder=True)
        if not self.found.absences.get(argument):
            own = [folder] if os.path.isfile(folder / "setup.py") else []
            inner = [path for path in projects.survey(folder).extensions if path != folder]
            inner = [path for path in inner if os.path.isfile(path / "setup.py")]
            absences = [self._inquiry.about_project(path, held) for path in own]
            for path in inner:
                within = [binary for binary in held if path in binary.parents]
                absences.append(self._inquiry.about_project(path, within))
            self.found.absences[argument] = list(filter(None, absences))
        return added

    def _not_found(self, name: str) -> Finding:
        known = [canonicalize_name(project.name) for project in self._projects]
        close = difflib.get_close_matches(canonicalize_name(name), known, n=1)
        message = (
            f"expected a file, a folder or a package of {self._python.executable}, found none."
        )
        fix = f"Did you mean {close[0]}?" if close else "Check the name, or give --python."
        return Finding.error(Code.SETTING, name, message, fix)

    def named(self, arguments: Sequence[str]) -> Found:
        for argument in arguments:
            path = as_path(argument)
            # Beside a checkout of a package, its bare name still means what is installed.
            installed = any(argument in (p.name, *p.imports) for p in self._projects)
            if argument and os.path.isdir(path) and not installed:
                added = self._folder(argument)
            elif os.path.lexists(path) and not os.path.isdir(path):
                added = self._file(path)
            else:
                added = self._package(argument, is_a_folder=False)
            self.found.named[argument] = added
        return self.found
