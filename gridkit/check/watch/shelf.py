"""Decides which calls are kept, writes them down, and says when there are enough."""

import contextlib
import hashlib
import json
import os
import time
import weakref
from pathlib import Path

from gridkit.base import child
from gridkit.check.call import Call
from gridkit.check.case import Case
from gridkit.check.folder import Folder
from gridkit.testing._parcel import Parcel, Pickler

_MOST_OF_ANY_KIND = 3  # Calls of one function.
_MOST_OF_NEW_KINDS = 8
_LEAST_CALLS = 10  # In a row that bring nothing new, before the program is stopped.
_PATIENCE_FOR_GRADIENTS = 10  # Times the usual.


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


class Shelf:
    def __init__(self, folder: Folder, most_bytes: int, patience: float) -> None:
        self._folder, self._most_bytes, self._patience = folder, most_bytes, patience
        self._settled: set[object] = set()
        self._dull_calls = 0
        self._progress: dict[int, int] = {}  # A descriptor, by the process's id.
        self.awaited: weakref.WeakSet[object] = weakref.WeakSet()  # Hooks that have not yet run.

    def claim(self, name: str, kind: object, shapes: object) -> Path | None:
        """The file for such a call, unless enough are kept, by whichever process."""
        self._dull_calls += 1
        if kind in self._settled or (kind, shapes) in self._settled:
            return None
        of_name = [path.stem for path in self._folder.calls.glob(f"{_digest(name)}-*.json")]
        stem = f"{_digest(name)}-{_digest(kind)}"
        is_known = any(other.startswith(stem) for other in of_name)
        if len(of_name) >= (_MOST_OF_ANY_KIND if is_known else _MOST_OF_NEW_KINDS):
            self._settled.add(kind)
            return None
        self._settled.add((kind, shapes))
        path = self._folder.calls / f"{stem}-{_digest(shapes)}.json"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return None
        self._dull_calls = 0
        return path

    def put(self, path: Path, call: Call, pickled: bytes, pickler: Pickler) -> None:
        size = len(pickled) + sum(x.numel() * x.element_size() for x in pickler.tensors)
        used = 0
        for other in self._folder.calls.glob("*.case"):
            with contextlib.suppress(FileNotFoundError):
                used += other.stat().st_size
        # A call inside a Function only stands in for that, and must not crowd others out.
        if used + size > self._most_bytes / (2 if call.inside else 1):
            raise MemoryError(
                f"its {size / 2**20:,.1f} MiB do not fit beside the {used / 2**20:,.1f} that are "
                "kept. Raise --keep-mib, or use smaller inputs"
            )
        case = path.with_suffix(".case")
        self._folder.note_surroundings(case)
        Case(call, Parcel.around(pickled, pickler)).save(case)

    def discard(self, path: Path, kind: object, shapes: object) -> None:
        self._settled.discard((kind, shapes))
        for file in self._folder.calls.glob(f"{path.stem}.*"):
            file.unlink()

    def note_progress(self, *facts: str) -> None:
        """Without facts, no call is under way."""
        if (pid := os.getpid()) not in self._progress:
            self._progress[pid] = os.open(self._folder.progress_file(), os.O_WRONLY | os.O_CREAT)
        os.pwrite(self._progress[pid], f"{json.dumps(facts) if facts else ''}\n".encode(), 0)

    def stop_if_enough(self) -> None:
        if self._dull_calls < _LEAST_CALLS:
            return
        patience = self._patience * (_PATIENCE_FOR_GRADIENTS if self.awaited else 1)
        if time.time() - self._folder.calls.stat().st_mtime >= patience:
            child.flush()
            self._folder.enough.touch()
            time.sleep(10)  # gridkit ends all the program's processes meanwhile.
            # No exception, or a `finally` could save a barely trained model over a good one.
            os._exit(0)
