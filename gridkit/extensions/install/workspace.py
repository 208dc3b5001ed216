"""Where a project is built. After a failure its objects stay, for the next attempt."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from gridkit.base import cache, lock
from gridkit.extensions.install.order import Order
from gridkit.extensions.plan import Setup

_SOURCE_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hxx", ".inl"}
# They change what a compile makes, and ninja does not see them.
_HIDDEN_SETTINGS = ("NVCC_PREPEND_FLAGS", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "CPATH")


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self.objects = folder, folder / "objects"
        self.inputs = folder / "inputs"  # They are made anew for each install.
        self.sources, self.overlay = self.inputs / "sources", self.inputs / "overlay"

    def _source_files(self) -> Iterator[Path]:
        for folder, _, names in os.walk(self.inputs):
            paths = (Path(folder, name) for name in names)
            yield from (p for p in paths if p.suffix in _SOURCE_SUFFIXES and not p.is_symlink())

    def restore_dates(self) -> None:
        """ninja goes by dates. A file that is as in the last attempt gets its date from then."""
        ledger = self.folder / "dates.json"
        before = json.loads(ledger.read_text()) if ledger.exists() else {}
        now = {}
        for path in self._source_files():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            last_digest, last_date = before.get(str(path), (None, None))
            if digest == last_digest:
                os.utime(path, ns=(last_date, last_date))
            else:
                path.touch()
            now[str(path)] = digest, path.stat().st_mtime_ns
        # A file that was edited may be a link to the user's older one again.
        if any(os.path.exists(path) for path in before.keys() - now.keys()):
            shutil.rmtree(self.objects, ignore_errors=True)
        self.objects.mkdir(exist_ok=True)
        draft = ledger.with_suffix(".draft")
        draft.write_text(json.dumps(now))
        draft.replace(ledger)

    def reset(self) -> None:
        """An earlier attempt, or an install that was killed, has left its inputs."""
        shutil.rmtree(self.inputs, ignore_errors=True)
        self.overlay.mkdir(parents=True)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _key(order: Order, setup: Setup) -> str:
    hidden = [os.environ.get(name) for name in _HIDDEN_SETTINGS]
    tools = [setup.python.torch, setup.toolkit, setup.facts.compiler]
    target = os.path.abspath(os.path.expanduser(order.target))
    described = [target, order.repair, setup.variables, hidden, setup.python.executable]
    described += map(str, tools)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


@contextlib.contextmanager
def opened(order: Order, setup: Setup, on_wait: Callable[[], object]) -> Iterator[Workspace]:
    """A second install of the same project waits for the first."""
    # Without links, as compilers and the project see its real path.
    place = setup.work.resolve() / "objects" / _key(order, setup)
    workspace = Workspace(place.with_suffix(".partial"))
    with lock.held(place, on_wait):
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace.inputs, ignore_errors=True)
            if setup.work != cache.folder() or not any(workspace.objects.rglob("*.o")):
                workspace.discard()
