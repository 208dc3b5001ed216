"""The extensions that a repository holds, from the text of their build files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_MOST_ENTRIES = 200_000  # A repository may hold a data set, and a folder may be a whole disk.
_MOST_BYTES = 2**20
_NOT_SEARCHED = re.compile(
    r"\..*|__pycache__|build|dist|node_modules|site-packages|.*\.egg-info"
    r"|(example|sample|test|benchmark|tutorial|doc)s?"
)
_COMPILES = re.compile(r"ext_modules|Extension\b|skbuild|scikit.build|cmake_args")
_WITH_TORCH_OR_CUDA = re.compile(r"cpp_extension|\bimport torch\b|\bfrom torch\b|\bnvcc\b|\.cu\b")
_CMAKE_WITH_THEM = re.compile(r"find_package\s*\(\s*(Torch|CUDA)|\bCUDA\b|torch", re.IGNORECASE)
_JUST_IN_TIME = re.compile(r"cpp_extension(\.load| import [^\n]*\bload)")


@dataclass
class Repository:
    extensions: list[Path] = field(default_factory=list)  # Their projects' folders.
    others: list[Path] = field(default_factory=list)  # They compile without torch or CUDA.
    just_in_time: list[Path] = field(default_factory=list)  # Python files that compile as they run.
    is_complete: bool = True  # False if it was too large to search.


def _text(path: Path) -> str:
    """Without comments."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, errors="replace") as file:
        return re.sub(r"(?m)^\s*#.*", "", file.read(_MOST_BYTES))


def is_project(folder: Path) -> bool:
    """A pyproject.toml may hold nothing but the settings of a linter."""
    tables = re.compile(r"^\s*\[\s*(project|build-system|tool\.poetry)\b", re.MULTILINE)
    return os.path.isfile(folder / "setup.py") or bool(
        tables.search(_text(folder / "pyproject.toml"))
    )


def _script(folder: Path) -> str:
    return _text(folder / "setup.py") + _text(folder / "pyproject.toml")


def uses_cmake(folder: Path) -> bool:
    return bool(re.search("cmake|skbuild|scikit.build", _script(folder), re.IGNORECASE))


def is_extension(folder: Path) -> bool:
    """Whether it is a project that compiles against torch, or for CUDA."""
    script = _script(folder)
    if not (is_project(folder) and _COMPILES.search(script)):
        return False
    lists = _text(folder / "CMakeLists.txt") if uses_cmake(folder) else ""
    return bool(_WITH_TORCH_OR_CUDA.search(script) or _CMAKE_WITH_THEM.search(lists))


def _walk(root: Path, found: Repository) -> Iterator[tuple[Path, list[str]]]:
    seen = 0
    for place, folders, names in os.walk(root):
        seen += len(names) + 1
        if seen > _MOST_ENTRIES:
            found.is_complete = False
            return
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        searched = (name for name in folders if not _NOT_SEARCHED.fullmatch(name))
        folders[:] = sorted(searched, key=lambda name: (name.startswith("data"), name))
        yield Path(place), names


def survey(root: Path) -> Repository:
    """The root itself may be among the extensions. Examples and tests are left out."""
    found = Repository()
    for folder, names in _walk(root, found):
        if "setup.py" in names or "pyproject.toml" in names:
            if is_extension(folder):
                found.extensions.append(folder)
            elif folder != root and "ext_modules" in _script(folder):
                found.others.append(folder)
        if not any(map(folder.is_relative_to, found.extensions)):
            scripts = (folder / name for name in sorted(names) if name.endswith(".py"))
            found.just_in_time += (path for path in scripts if _JUST_IN_TIME.search(_text(path)))
    return found
