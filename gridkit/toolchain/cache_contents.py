"""Lists and clears the cache. Each folder in it is one kind of thing, such as `toolchains`."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gridkit.toolchain import cache


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    bytes: int


def kinds() -> list[str]:
    return sorted(path.name for path in cache.folder().glob("*") if path.is_dir())


def _size(path: Path) -> int:
    files = [path]
    if not path.is_symlink():
        files += [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    size = 0
    for file in files:
        with suppress(FileNotFoundError):  # An install may be at work here.
            size += file.lstat().st_size
    return size


def _paths(kind: str) -> list[Path]:
    """Locks stay: two installs that lock different files of one name would both go ahead."""
    return sorted(path for path in (cache.folder() / kind).glob("*") if path.suffix != ".lock")


def entries(kind: str) -> list[Entry]:
    return [Entry(kind, path.name, _size(path)) for path in _paths(kind)]


def _delete(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    # Moved aside first, so that an interruption leaves no half of it under its name.
    doomed = tempfile.mkdtemp(prefix=".deleted-", dir=path.parent)
    path.rename(doomed)
    shutil.rmtree(doomed)


def _delete_unless_in_use(path: Path) -> bool:
    if path.suffix != ".partial":
        _delete(path)
        return True
    with open(path.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        _delete(path)
    return True


def clear(kind: str) -> list[Entry]:
    """Returns what it deleted. A download that is under way is left alone."""
    folder = cache.folder() / kind
    return [entry for entry in entries(kind) if _delete_unless_in_use(folder / entry.name)]
