"""Finds modules as `import` would, without running any."""

import ast
import contextlib
import functools
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from gridkit.diagnose.doctor import imports
from gridkit.diagnose.doctor.imports import Import
from gridkit.diagnose.doctor.wheels import BINARY
from gridkit.system.python.interpreter import Python

_NOT_SEARCHED = ("__pycache__", "build", "dist", "site-packages", "node_modules", "tests", "test")
_MOST_FILES = 50_000


def is_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def stem(path: Path) -> str:
    """The name of the module in a file."""
    return path.name.partition(".")[0]


def is_binary(path: Path) -> bool:
    return bool(BINARY.fullmatch(path.name))


def is_namespace(place: Path) -> bool:
    return os.path.isdir(place) and not any(place.glob("__init__.*"))


def files_below(top: Path) -> Iterator[Path]:
    """Leaves out tests, what a build leaves behind, and environments."""
    seen = 0
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(n for n in folders if n not in _NOT_SEARCHED and n[0] != ".")
        if "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
        yield from (Path(folder, name) for name in sorted(files))
        seen += len(files) + 1
        if seen > _MOST_FILES:
            return


def places_in(folder: Path, name: str) -> list[Path]:
    """What `name` may mean in a folder. Binaries for any Python count, and come before sources."""
    base = folder.joinpath(*name.split("."))
    with contextlib.suppress(OSError):
        files = sorted(base.parent.glob(f"{base.name}.*"))
        sources = [file for file in files if file.name in (f"{base.name}.py", f"{base.name}.pyc")]
        return [*([base] if base.is_dir() else []), *filter(is_binary, files), *sources]
    return []


def imports_of(home: Path, files: list[Path], words: str) -> Iterator[Import]:
    """The imports in those of a package's files that may import a match of the pattern `words`."""
    # Parsing every file of a large package would take many seconds.
    whole_word = re.compile(rf"\b(?:{words})\b")
    for file in files:
        if file.suffix == ".py" and whole_word.search(text := imports.text_of(file)):
            package = ".".join(file.relative_to(home.parent).parts[:-1])
            yield from imports.of_file(file, text, package)


def project_of(path: Path) -> Path | None:
    """The nearest folder with a setup.py above a file, unless the file is an installed copy."""
    for folder in path.parents:
        if folder.name.endswith("-packages"):
            break
        if os.path.isfile(folder / "setup.py"):
            return folder
    return None


def uses_of(binary: Path, top: Path) -> list[Import]:
    """Where the package in `top` imports a binary that lies in it."""
    name = ".".join([*binary.relative_to(top.parent).parts[:-1], stem(binary)])
    found = imports_of(top, list(files_below(top)), re.escape(stem(binary)))
    return [use for use in found if use.module == name]


class Modules:
    def __init__(self, python: Python, env: Mapping[str, str]) -> None:
        self._sites = python.sites
        self.current: Path | None = None  # Python searches it first, for -c, -m and a prompt.
        if not (env.get("PYTHONSAFEPATH") and python.version >= (3, 11)):
            with contextlib.suppress(OSError):
                self.current = Path.cwd()

    @functools.cached_property
    def _editable(self) -> dict[str, Path]:
        """What setuptools' hooks for editable installs add, after the whole search path."""
        mapped = {}
        for hook in (hook for site in self._sites for hook in site.glob("__editable__*finder.py")):
            table = re.search(r"^MAPPING\b.*?= *(\{.*\})$", imports.text_of(hook), re.MULTILINE)
            with contextlib.suppress(ValueError, SyntaxError, TypeError, AttributeError):
                for name, place in ast.literal_eval(table[1] if table else "{}").items():
                    mapped[name] = Path(place)
        return mapped

    def on_path(self, top: str) -> list[Path]:
        folders = dict.fromkeys(filter(None, [self.current, *self._sites]))
        return [place for folder in folders for place in places_in(folder, top)]

    def places(self, top: str) -> list[Path]:
        """All that a top-level name may mean. What Python would take comes first."""
        found = self.on_path(top)
        # A folder without __init__.py counts only if nothing else on the path has that name.
        found.sort(key=is_namespace)
        if mapped := self._editable.get(top):
            found += places_in(mapped.parent, mapped.name)
        return list(dict.fromkeys(found))

    def in_an_egg(self, top: str) -> list[Path]:
        """The zipped eggs that hold a top-level name."""
        eggs = []
        for egg in filter(os.path.isfile, self._sites):
            with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(egg) as archive:
                if any(name.startswith((f"{top}.", f"{top}/")) for name in archive.namelist()):
                    eggs.append(egg)
        return eggs


def within(place: Path, name: str) -> list[Path]:
    """What a full name leads to, from the place of its first part.

    It stops at a file on the way, as a module may make submodules of its own.
    """
    found = [place]
    for part in name.split(".")[1:]:
        if files := [each for each in found if not os.path.isdir(each)]:
            return files
        found = places_in(found[0], part) if found else []
    return found
