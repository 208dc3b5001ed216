"""Lists and clears the cache. Each folder in it is one kind of thing, such as `toolchains`.

People keep files of their own there too. So an entry counts as gridkit's only if it has a name
that gridkit makes up, holds what gridkit puts there, and is reached through no link.
"""

import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gridkit.base import cache, lock
from gridkit.toolchain import parts

_DIGEST = r"[0-9a-f]{16}"
_PART = r"(?:(?:cuda|eigen|sparsehash)-\d+\.\d+(?:-pypi)?|gcc-\d+)-\w+"
_DOOMED = re.compile(r"\.gridkit-deleted-[0-9a-f]{32}")
_LOCKS = (lock.SUFFIX, ".lock")


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    bytes: int


def _holds_only(pattern: str) -> Callable[[Path], bool]:
    return lambda path: path.is_dir() and all(re.fullmatch(pattern, n) for n in os.listdir(path))


def _holds(name: str) -> Callable[[Path], bool]:
    return lambda path: os.path.isfile(path / name)


_IN_A_SHELF = r"\d.*-cuda[\d.]+-[0-9a-f]{16}|\.unfinished-\w+|failed-.*|.*\.(?:lock|lease)"
# For each kind, the names of its entries and a test of what they hold. Group 1 names the lock.
_OURS: dict[str, dict[str, Callable[[Path], bool]]] = {
    "builds": {f"({_DIGEST})": _holds_only(_IN_A_SHELF)},
    "jit": {f"({_DIGEST})": _holds_only(r"sources|overlay|repairs\.txt")},
    "links": {f"({_DIGEST})": _holds_only(r"lib.*\.so|gridkit-\w+\+\+")},
    "logs": {r"(install-\d{8}-\d{6}-\w{8})\.(?:log|patch)": Path.is_file},
    "objects": {rf"({_DIGEST})\.partial": _holds_only(r"inputs|objects|dates\.\w+")},
    "repairs": {f"({_DIGEST})": _holds("gridkit_prelude.h")},
    "toolchains": {
        f"({_PART})": _holds(parts.MANIFEST),
        rf"\.({_PART})(?:\.\w{{8}})?\.partial": Path.is_dir,
    },
    "wheels": {
        f"({_DIGEST}-{_DIGEST})": _holds_only(r"manifest\.json|repairs\.patch|.*\.whl"),
        r"(\.unfinished-\w{8})": _holds_only("entry"),
    },
}
KINDS = tuple(_OURS)


def _guarded(kind: str, path: Path) -> Path | None:
    """The path whose lock is held while this entry is in use. None if it is not gridkit's."""
    if path.is_symlink():
        return None
    if _DOOMED.fullmatch(path.name):
        return path
    for pattern, is_as_made in _OURS[kind].items():
        if (found := re.fullmatch(pattern, path.name)) and is_as_made(path):
            return path.with_name(found[1])
    return None


def _size(path: Path) -> int:
    files = [path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)]
    size = 0
    for file in files:
        with suppress(FileNotFoundError):  # An install may be at work here.
            size += file.lstat().st_size
    return size


def _paths(kind: str) -> list[Path]:
    folder = cache.folder() / kind
    found = [] if folder.is_symlink() else folder.glob("*")
    return sorted(path for path in found if path.suffix not in _LOCKS)


def entries(kind: str) -> list[Entry]:
    return [Entry(kind, path.name, _size(path)) for path in _paths(kind) if _guarded(kind, path)]


def strangers() -> list[Path]:
    """What lies in the cache, and is left alone."""
    top = [p for p in cache.folder().glob("*") if p.name not in KINDS or p.is_symlink()]
    return sorted([*top, *(p for kind in KINDS for p in _paths(kind) if not _guarded(kind, p))])


def _delete(path: Path) -> None:
    if path.is_file():
        path.unlink()
    else:  # Moved aside first, so that an interruption leaves no half of it under its name.
        shutil.rmtree(path.rename(path.with_name(f".gridkit-deleted-{uuid.uuid4().hex}")))


def delete_unless_in_use(kind: str, path: Path) -> bool:
    guarded = _guarded(kind, path)
    if guarded is None:
        return False
    # A full disk has no room for a lock, and is when clearing is needed most.
    if not os.path.lexists(f"{guarded}{lock.SUFFIX}"):
        _delete(path)
        return True
    with suppress(lock.BusyError), lock.held(guarded, on_wait=None):
        _delete(path)
        return True
    return False


def clear(kind: str) -> list[Entry]:
    """Returns what it deleted. A download or a build that is under way is left alone."""
    folder = cache.folder() / kind
    return [entry for entry in entries(kind) if delete_unless_in_use(kind, folder / entry.name)]
