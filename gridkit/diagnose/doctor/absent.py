"""Finds out which compiled modules one package expects and lacks, and why."""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from gridkit.base.findings import Severity
from gridkit.diagnose.doctor import imports, modules
from gridkit.diagnose.doctor.imports import Import, SetupScript
from gridkit.diagnose.doctor.modules import Modules, is_binary, is_namespace
from gridkit.system.python.installed import Package

_COMPILED_NAME = r"_C|_ext|_cuda|\w+_(?:cuda|C)|\w+CUDA"  # As torch's extensions are named.
SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx")
SOURCE_FOLDERS = ("src", "python", "lib")  # They may lie between a package and its setup.py.


class Why(Enum):
    HIDDEN = auto()
    DELETED = auto()
    NOT_BUILT = auto()
    LEFT_IN_BUILD = auto()
    NO_TRACE = auto()


@dataclass(frozen=True)
class Absence:
    why: Why
    subject: str
    names: tuple[str, ...] = ()  # Of the modules, where they are known.
    severity: Severity = Severity.ERROR
    clue: Path | None = None  # The file that shows that they are expected, or the built copy.
    place: Path | None = None  # What hides them, or where a build left them.
    package: Package | None = None
    project: Path | None = None  # The folder with the setup.py.
    in_place: bool = False  # Whether Python imports the package from among its sources.
    condition: str = ""  # Under which setup.py builds the first of them.
    beside: tuple[Path, ...] = ()  # Binaries of deleted modules that have another file name.


def looks_compiled(name: str) -> bool:
    return bool(re.fullmatch(_COMPILED_NAME, name.rpartition(".")[2]))


def _project_around(home: Path) -> Path | None:
    folders = [home] if is_namespace(home) else []
    folders += home.parents[: 2 if home.parent.name in SOURCE_FOLDERS else 1]
    # Careless packages put their setup.py into site-packages.
    possible = (folder for folder in folders if not folder.name.endswith("-packages"))
    return next((folder for folder in possible if os.path.isfile(folder / "setup.py")), None)


def local_source(package: Package | None) -> Path | None:
    source = package.pips_source if package else None
    return Path(source) if source and os.path.isdir(source) else None


def left_in_build(absence: Absence) -> Absence:
    """`setup.py build` compiles into a folder that Python does not search."""
    if absence.project and absence.in_place:
        for name in absence.names:
            for folder in sorted(absence.project.glob("build/lib*")):
                if built := list(filter(is_binary, modules.places_in(folder, name))):
                    return replace(absence, why=Why.LEFT_IN_BUILD, place=built[0])
    return absence


class Contents:
    """One top-level package or module, and the project that it is built from."""

    def __init__(self, home: Path, package: Package | None, finder: Modules) -> None:
        self.home, self.package, self._finder = home, package, finder
        self.top = modules.stem(home)
        self.files = list(modules.files_below(home)) if home.is_dir() else [home]
        around = _project_around(home)
        self.project = around or local_source(package)
        self.in_place = around is not None or bool(package and package.is_editable)
        self.setup = imports.setup_script(self.project) if self.project else SetupScript()

    def find(self, name: str) -> list[Path]:
        top = name.partition(".")[0]
        homes = [self.home] if top == self.top else self._finder.places(top)
        found = [place for home in homes for place in modules.within(home, name)]
        if self.package:  # Some editable installs keep the binaries apart from the sources.
            found += filter(is_binary, modules.places_in(self.package.info.parent, name))
        if top != self.top:
            found += self._finder.in_an_egg(top)
        # The sources of `_ext` are often in a folder of that name.
        return [place for place in found if not is_namespace(place) or any(place.rglob("*.py"))]

    @functools.cached_property
    def built(self) -> list[Path]:
        declared = [place for name in self.setup.modules for place in self.find(name)]
        recorded = self.package.binaries if self.package else []
        return list(filter(is_binary, [*self.files, *declared, *recorded]))

    @functools.cached_property
    def sources(self) -> list[Path]:
        beside = modules.files_below(self.project) if self.project else ()
        return [file for file in (*self.files, *beside) if file.suffix in SOURCES]

    def _is_own(self, name: str) -> bool:
        return name.startswith((f"{self.top}.", f"{self.top}_")) or name in self.setup.modules

    def _is_missing(self, use: Import) -> bool:
        parent, _, last = use.module.rpartition(".")
        if (parent and not self._is_own(use.module)) or not modules.is_name(use.module):
            return False
        if self.find(use.module):
            return False
        if use.may_be_attribute and use.module not in self.setup.modules:
            folders = self.find(parent)
            return bool(folders) and not imports.may_define(folders[0] / "__init__.py", last)
        return True

    def _compiled_names(self) -> set[str]:
        """The last parts of names that, by the sources or by setup.py, are of compiled modules."""
        names = {name.rpartition(".")[2] for name in self.setup.modules}
        stubs = [file for file in self.files if file.suffix == ".pyi"]
        for file in (*self.sources, *stubs):
            if file.suffix == ".pyx" or file.name.startswith("_"):
                names.add(file.stem)
        return names - {"__init__"}

    def missing_imports(self) -> list[Import]:
        # Beside a binary, a name alone is too weak a sign: the rest may be for other back ends.
        if self.built:
            unconditional = (name for name in self.unbuilt() if not self.setup.modules[name])
            words = [re.escape(name.rpartition(".")[2]) for name in unconditional]
        else:
            words = [_COMPILED_NAME, *map(re.escape, sorted(self._compiled_names()))]
        pattern = "|".join(words)
        uses = modules.imports_of(self.home, self.files, pattern) if words else ()
        compiled = [use for use in uses if re.fullmatch(pattern, use.module.rpartition(".")[2])]
        if self.sources and not self.built:
            compiled += self._private_imports_of_init()
        missing = filter(self._is_missing, compiled)
        # Another project's module is no half of this one, unless this has sources for it.
        has_cuda = any(file.suffix == ".cu" for file in self.sources)
        return [use for use in missing if has_cuda or self._is_own(use.module)]

    def _private_imports_of_init(self) -> Iterator[Import]:
        init = self.home / "__init__.py"
        for use in imports.of_file(init, imports.text_of(init), self.top):
            if use.module.startswith(f"{self.top}._") and "version" not in use.module:
                yield use

    def unbuilt(self) -> list[str]:
        return [name for name in self.setup.modules if not self.find(name)]

    def absence(self, names: list[str], severity: Severity, clue: Path | None) -> Absence:
        absence = Absence(Why.NOT_BUILT, self.top, tuple(dict.fromkeys(names)), severity, clue)
        known = replace(absence, package=self.package, project=self.project, in_place=self.in_place)
        condition = self.setup.modules.get(names[0], "") if len(set(names)) == 1 else ""
        return left_in_build(replace(known, condition=condition))

    def _is_expected(self, use: Import) -> bool:
        """Whether setup.py builds an optional module, or its importer compiles it if need be."""
        compiles = self._is_own(use.module) and "cpp_extension" in imports.text_of(use.file)
        return compiles or use.module in self.setup.modules

    def judge(self) -> Absence | None:
        uses = self.missing_imports()
        required = [use for use in uses if use.required and self._is_own(use.module)]
        if required:
            return self.absence([use.module for use in required], Severity.ERROR, required[0].file)
        if self.built:
            return None
        if uses := [use for use in uses if self._is_own(use.module)] or uses:
            severity = Severity.WARNING if any(map(self._is_expected, uses)) else Severity.NOTE
            return self.absence([use.module for use in uses], severity, uses[0].file)
        if self.project and self.sources and (self.unbuilt() or self.setup.uses_torchs_builder):
            # Nothing imports it by name, so only torch's extensions are taken to be essential.
            severity = Severity.ERROR if self.setup.uses_torchs_builder else Severity.WARNING
            return self.absence(self.unbuilt(), severity, self.project / "setup.py")
        return None

    def judge_module(self, name: str) -> Absence | None:
        """For a module that the user named, and that is not there."""
        last = re.escape(name.rpartition(".")[2])
        uses = [u for u in modules.imports_of(self.home, self.files, last) if u.module == name]
        if self.project and name in self.setup.modules:
            return self.absence([name], Severity.ERROR, self.project / "setup.py")
        if uses and self._is_missing(uses[0]) and (looks_compiled(name) or self.sources):
            return self.absence([name], Severity.ERROR, uses[0].file)
        if looks_compiled(name) and self.sources and not self.built:
            return self.absence([name], Severity.ERROR, None)
        return None
