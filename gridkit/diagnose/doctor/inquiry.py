"""Follows a name or a project's folder to its compiled modules, or to why they are missing."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from gridkit.base.findings import Severity
from gridkit.diagnose.doctor import imports, modules
from gridkit.diagnose.doctor.absent import (
    SOURCE_FOLDERS,
    SOURCES,
    Absence,
    Contents,
    Why,
    left_in_build,
    local_source,
    looks_compiled,
)
from gridkit.diagnose.doctor.modules import Modules, is_binary, is_namespace
from gridkit.system.python import installed
from gridkit.system.python.installed import Package
from gridkit.system.python.interpreter import Python

_DEEPEST_SETUP = 4


@dataclass
class Answer:
    absences: list[Absence] = field(default_factory=list)
    binaries: list[Path] = field(default_factory=list)  # Files, eggs and folders to be examined.


def _binaries_below(place: Path) -> list[Path]:
    return list(filter(is_binary, modules.files_below(place) if place.is_dir() else [place]))


def _came_from(package: Package, project: Path) -> bool:
    """By pip's note, or by that of `gridkit install`."""
    source = package.pips_source
    with contextlib.suppress(ValueError):
        source = package.origin().source
    return source is not None and Path(source).resolve() == project.resolve()


class Inquiry:
    def __init__(self, python: Python, env: Mapping[str, str]) -> None:
        self._python, self._finder = python, Modules(python, env)

    @functools.cached_property
    def _packages(self) -> dict[str, Package]:
        return installed.packages(self._python.sites)

    def _owner(self, home: Path) -> Package | None:
        for package in self._packages.values():
            if package.info.parent == home.parent and package.provides(modules.stem(home)):
                return package
            source = local_source(package) if package.is_editable else None
            # An environment may lie inside the project.
            if source and source in home.parents and not home.parent.name.endswith("-packages"):
                return package
        return None

    def _hidden(self, places: list[Path], name: str) -> Absence | None:
        """Whether the copy that Python takes lacks binaries that a later one has."""
        first, *others = places
        if any(_binaries_below(place) for place in modules.within(first, name)):
            return None
        for other in others:
            if (
                is_namespace(other)
                or other.parent == first.parent
                or first.resolve() == other.resolve()
            ):
                continue
            if is_namespace(first) and other in self._finder.on_path(modules.stem(other)):
                continue
            if any(_binaries_below(place) for place in modules.within(other, name)):
                return Absence(Why.HIDDEN, name, clue=other, place=first)
        return None

    def _deleted(self, package: Package, name: str = "") -> Absence | None:
        """Of the binaries that it recorded, those at or below the module `name`."""
        site, names = package.info.parent, []
        beside: list[Path] = []
        for path in package.binaries:
            module = ".".join([*path.relative_to(site).parts[:-1], modules.stem(path)])
            if (not name or f"{module}.".startswith(f"{name}.")) and not os.path.exists(path):
                names.append(module)
                beside += filter(is_binary, modules.places_in(path.parent, modules.stem(path)))
        if not names:
            return None
        clue = package.info / "RECORD"
        absence = Absence(Why.DELETED, package.name, tuple(names), clue=clue, package=package)
        return replace(absence, beside=tuple(dict.fromkeys(beside)))

    def _about_module(self, name: str, answer: Answer) -> None:
        top = name.partition(".")[0]
        places = self._finder.places(top)
        if not places:
            answer.binaries += self._finder.in_an_egg(top)
            return
        home = places[0]
        if hidden := self._hidden(places, name):
            answer.absences.append(hidden)
            home = hidden.clue or home
        elif is_namespace(home):
            home = next((place for place in places if not is_namespace(place)), home)
        contents = Contents(home, self._owner(home), self._finder)
        twins = [place for place in places if place.parent == home.parent and is_binary(place)]
        found = contents.find(name)
        answer.binaries += [*found, *twins] if name != top else [home, *twins]
        if name == top:
            answer.binaries += (path for path in contents.built if home not in path.parents)

        absence = self._deleted(contents.package, name) if contents.package else None
        if absence is None and not found and name != top:
            absence = contents.judge_module(name)
        elif absence is None and name != top and os.path.isfile(found[0] / "setup.py"):
            # A subpackage with a build of its own.
            declared = imports.setup_script(found[0]).modules
            unbuilt = [each for each in declared if not contents.find(each)]
            if unbuilt and not _binaries_below(found[0]):
                absence = self._unbuilt(name, unbuilt, found[0])
        elif absence is None and not any(map(is_binary, [*found, *twins])):
            absence = contents.judge()
        if absence:
            answer.absences.append(absence)

    def _projects_nearby(self) -> Iterator[Path]:
        """Folders with a setup.py, in the current one and in the sources of what is installed."""
        sources = map(local_source, self._packages.values())
        for root in dict.fromkeys(filter(None, [self._finder.current, *sources])):
            for file in modules.files_below(root):
                if file.name == "setup.py" and len(file.relative_to(root).parts) <= _DEEPEST_SETUP:
                    yield file.parent

    def _importer(self, name: str) -> Absence | None:
        """The installed package that imports a top-level module and has sources for it."""
        for package in self._packages.values():
            has_sources = any(file.endswith(".cu") for file in package.files)
            if not (has_sources or name.startswith(package.name.replace("-", "_") + "_")):
                continue
            for top in package.top_names:
                for home in modules.places_in(package.info.parent, top):
                    if absence := Contents(home, package, self._finder).judge_module(name):
                        return replace(absence, subject=name)
        return None

    def _unbuilt(self, subject: str, names: list[str], project: Path) -> Absence:
        owners = (each for each in self._packages.values() if local_source(each) == project)
        owner = next(owners, None)
        absence = Absence(
            Why.NOT_BUILT,
            subject,
            tuple(names),
            clue=project / "setup.py",
            package=owner,
            project=project,
            in_place=bool(owner and owner.is_editable),
            condition=imports.setup_script(project).modules[names[0]] if names else "",
        )
        return left_in_build(absence)

    def _nowhere(self, name: str) -> Absence | None:
        """For a module of which Python finds not even the first part."""
        for package in self._packages.values():
            if deleted := self._deleted(package, name):
                return deleted
        for project in self._projects_nearby():
            declared = imports.setup_script(project).modules
            if names := [each for each in declared if f"{each}.".startswith(f"{name}.")]:
                return self._unbuilt(name, names, project)
        if looks_compiled(name) and name.isidentifier():
            return self._importer(name) or Absence(Why.NO_TRACE, name, (name,))
        return None

    def _is_installed(self, name: str) -> bool:
        """Whether some copy of the module, even a hidden one, is or holds a binary."""
        top = name.partition(".")[0]
        places = [each for home in self._finder.places(top) for each in modules.within(home, name)]
        return any(map(_binaries_below, places)) or bool(self._finder.in_an_egg(top))

    def _lacking(self, project: Path, homes: list[Path]) -> list[str] | None:
        """The modules that are neither built in place nor installed. None if nothing is amiss.

        The list is empty if setup.py computes the names, and nothing was built.
        """
        setup, files = imports.setup_script(project), list(modules.files_below(project))
        binaries = list(filter(is_binary, files))
        for package in self._packages.values():
            if _came_from(package, project):
                binaries += filter(os.path.exists, package.binaries)
        if not setup.modules:
            compiles = setup.uses_torchs_builder and any(f.suffix in SOURCES for f in files)
            is_built = binaries or any(self._is_installed(home.name) for home in homes)
            return [] if compiles and not is_built else None
        stems = set(map(modules.stem, binaries))
        names = [
            name
            for name in setup.modules
            if name.rpartition(".")[2] not in stems and not self._is_installed(name)
        ]
        if len(names) < len(setup.modules):  # There was a build, which may leave out some parts.
            names = [name for name in names if not setup.modules[name]]
        return names or None

    def about_project(self, project: Path, held: Sequence[Path]) -> Absence | None:
        """For a folder with a setup.py. `held` has its binaries, with those in build/ or wheels."""
        parents = [project, *(project / name for name in SOURCE_FOLDERS)]
        homes = sorted(init.parent for parent in parents for init in parent.glob("*/__init__.py"))
        names = self._lacking(project, homes)
        if names is None:
            return None
        absence = self._unbuilt(str(project), names, project)
        if not imports.setup_script(project).uses_torchs_builder:
            absence = replace(absence, severity=Severity.WARNING)
        tops = {name.partition(".")[0] for name in names}
        for home in (home for home in homes if home.name in tops):
            # The package's imports tell whether it can do without them.
            if of_package := Contents(home, self._owner(home), self._finder).judge():
                absence = of_package
                break
        stems = {name.rpartition(".")[2] for name in names}
        if built := [path for path in held if not names or modules.stem(path) in stems]:
            # A build that is meant for another machine need not be installed on this one.
            left = replace(absence, why=Why.LEFT_IN_BUILD, place=built[0])
            return replace(left, severity=Severity.WARNING)
        return absence

    def about(self, name: str) -> Answer:
        """`name` is a distribution's, or one that is imported."""
        answer = Answer()
        package = self._packages.get(canonicalize_name(name))
        if package and (deleted := self._deleted(package)):
            return Answer([deleted])
        if package and name not in package.top_names:
            tops = package.top_names or [package.name.replace("-", "_")]
        else:
            tops = [name] if modules.is_name(name) else []
        for top in tops:
            self._about_module(top, answer)
        is_found = answer.absences or answer.binaries or package
        if tops and not is_found and not self._finder.places(name.partition(".")[0]):
            answer.absences += filter(None, [self._nowhere(name)])
        return answer
