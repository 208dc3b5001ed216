"""A private copy of a project, so that a build changes nothing and meets no stale output."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from gridkit.base.findings import Code, Finding, UsageError

_PROJECT_FILES = ("setup.py", "pyproject.toml")
_ARCHIVE = re.compile(r".*\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.\w+)", re.IGNORECASE)
_LIST = re.compile(r"[^\s@:]*\.(txt|in|ya?ml|lock|toml|cfg|json|cu|cpp)", re.IGNORECASE)
_FILE_URL = re.compile(r"(?:[\w.\[\], -]+@ *)?(file:.*)")
_LARGE = 20 << 20
_OUTPUT = re.compile(r"__pycache__|.*\.egg-info|.*\.(cpython-.*|abi3)\.so")
# Projects reach up for shared headers and version files.
_LEVELS_UP, _MOST_SIBLINGS = 2, 500
_MARK = ".gridkit-private-copy"


def _refuse_other_file(target: str) -> UsageError:
    """pip would look for a package of that name, which anyone may have published."""
    found = "another kind of file" if os.path.exists(os.path.expanduser(target)) else "no such file"
    message = f"expected a project's folder, an archive, a URL or a requirement, found {found}."
    fix = "Give a list of requirements after -r, and an extension by its folder."
    return UsageError(Finding.error(Code.SETTING, target, message, fix))


def local_project(target: str) -> Path | None:
    """None for an archive or a requirement. Raises UsageError for a path that is no project."""
    # pip would build such a folder in place.
    if as_url := _FILE_URL.fullmatch(target):
        url = urlsplit(as_url[1])
        folder = Path(unquote(url.path), *parse_qs(url.fragment).get("subdirectory", []))
        return local_project(str(folder)) if folder.is_dir() else None
    if "://" in target:
        return None
    path = Path(os.path.expanduser(target))
    if path.name in _PROJECT_FILES and path.is_file():
        path = path.parent
    if any((path / name).is_file() for name in _PROJECT_FILES):
        return path
    if path.is_file() and _ARCHIVE.fullmatch(target):
        return None
    is_named_like_a_file = _LIST.fullmatch(target) or target == "setup.py"
    if not path.is_dir() and (is_named_like_a_file or path.is_file()):
        raise _refuse_other_file(target)
    looks_like_a_path = path.is_dir() or "/" in target or target.startswith((".", "~"))
    if target and not looks_like_a_path and not _ARCHIVE.fullmatch(target):
        return None
    found = "a folder without either" if path.is_dir() else "nothing there"
    message = f"expected a folder with a setup.py or a pyproject.toml, found {found}."
    fix = "Give the extension's own folder."
    raise UsageError(Finding.error(Code.SETTING, target, message, fix))


def _copy_file(source: Path, copy: Path) -> None:
    shutil.copy(source, copy)
    copy.chmod(source.stat().st_mode | 0o200)


def _link_entries(source: Path, copy: Path) -> None:
    copy.mkdir()
    for entry in source.iterdir():
        (copy / entry.name).symlink_to(entry)


def _is_output(entry: Path, top: bool) -> bool:
    is_named_so = top and entry.name in ("build", "dist")
    return (is_named_so and not (entry / "__init__.py").exists()) or bool(
        _OUTPUT.fullmatch(entry.name)
    )


def _copy(source: Path, copy: Path, top: bool) -> None:
    copy.mkdir()
    for entry in source.iterdir():
        if _is_output(entry, top):
            continue
        shared = entry.name == ".git" or (entry / "pyvenv.cfg").exists() or entry.is_symlink()
        if shared or (entry.is_file() and entry.stat().st_size > _LARGE):
            (copy / entry.name).symlink_to(os.path.realpath(entry))
        elif entry.is_dir():
            _copy(entry, copy / entry.name, top=False)
        elif entry.is_file():
            _copy_file(entry, copy / entry.name)


def private_copy(project: Path, scratch: Path) -> Path:
    """The project's surroundings are links to the originals."""
    project, folder = project.resolve(), scratch
    scratch.mkdir(parents=True, exist_ok=True)
    (scratch / _MARK).touch()
    for kept in [*project.parents[: _LEVELS_UP - 1][::-1], project]:
        folder.mkdir(exist_ok=True)
        siblings = list(kept.parent.iterdir()) if os.access(kept.parent, os.R_OK) else []
        if len(siblings) > _MOST_SIBLINGS:
            siblings = []
        for sibling in siblings:
            if sibling != kept and sibling.name != _MARK:
                (folder / sibling.name).symlink_to(sibling)
        folder = folder / (kept.name or "root")
    _copy(project, folder, top=True)
    return folder


def root_of(copy: Path) -> Path:
    """The folder that holds a private copy and its surroundings."""
    return next((folder for folder in copy.parents if (folder / _MARK).exists()), copy)


def own(path: Path, root: Path) -> Path:
    """Replaces the links between `root` and `path` with copies, so that `path` may be written.

    Returns it without any "..". Raises ValueError if it does not lie in `root`.
    """
    inside = Path(os.path.normpath(path)).relative_to(root)
    place = root
    for name in inside.parts:
        place = place / name
        if place.is_symlink():
            original = place.resolve()
            place.unlink()
            if original.is_dir():
                _link_entries(original, place)
            else:
                _copy_file(original, place)
    return place


def files(project: Path) -> Iterator[Path]:
    """Without what builds leave there, hidden folders and environments."""
    for place, folders, names in os.walk(project):
        folder = Path(place)
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and not _is_output(folder / name, folder == project)
            and not any(os.path.exists(folder / name / f) for f in ("pyvenv.cfg", "conda-meta"))
        ]
        yield from (folder / name for name in names)
