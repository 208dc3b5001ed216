"""Python work that may crash or hang, done in a child process that tells how far it got.

The work is a function that takes `tell`, and calls `tell(step, value)` before each risky step.
Each call is appended to a journal, a file in memory that both processes hold open. What the work
returns is the journal's last entry. So whatever becomes of the child, the parent knows its last
step and its result so far. A pipe would not do: a child that freezes in the middle of a message
would block the parent too.

`run` waits for the end of the work in a new interpreter. `follow` forks, and yields each value as
it comes.
"""

import base64
import ctypes
import os
import pickle
import signal
import struct
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gridkit.base import process

Tell = Callable[[str, Any], None]
Work = Callable[[Tell], Any]

_LENGTH = struct.Struct("<Q")
_POLL_SECONDS = 0.005
_PR_SET_PDEATHSIG = 1
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main()"


@dataclass(frozen=True)
class _Entry:
    step: str
    value: Any
    is_result: bool = False


@dataclass(frozen=True)
class Ending:
    finished: bool
    step: str  # The last one that was told.
    value: Any  # What the work returned, or else the last value that it told.
    outcome: process.Outcome

    @property
    def hung(self) -> bool:
        return not self.finished and self.outcome.status is None

    @property
    def last_words(self) -> str:
        """A sentence to append to a message, or nothing if the child printed nothing."""
        lines = self.outcome.output.strip().splitlines()
        return f" Its last words: {lines[-1].strip()[:300]}" if lines else ""


class _Journal:
    """Pickled entries, each after its length. The child writes, and the parent reads."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._read_up_to = 0

    def write(self, entry: _Entry) -> None:
        data = pickle.dumps(entry)
        with open(self._descriptor, "wb", closefd=False) as file:
            file.write(_LENGTH.pack(len(data)) + data)

    def new_entries(self) -> Iterator[_Entry]:
        """An entry that is only partly written is left for the next call."""
        while True:
            header = os.pread(self._descriptor, _LENGTH.size, self._read_up_to)
            if len(header) < _LENGTH.size:
                return
            (length,) = _LENGTH.unpack(header)
            data = os.pread(self._descriptor, length, self._read_up_to + _LENGTH.size)
            if len(data) < length:
                return
            self._read_up_to += _LENGTH.size + length
            yield pickle.loads(data)


def _serve(work: Work, journal: _Journal, parent: int) -> None:
    """The child's side."""
    # Or a child that hangs would outlive a parent that is killed, and keep its GPU.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return

    def tell(step: str, value: object) -> None:
        journal.write(_Entry(step, value))

    result = work(tell)
    journal.write(_Entry("done", result, is_result=True))


def _main() -> None:
    work, descriptor, parent = pickle.loads(base64.b64decode(sys.argv[1]))
    _serve(work, _Journal(descriptor), parent)
    os._exit(0)  # The result is out, and a broken driver may hang in its clean-up.


def run(
    work: Work,
    seconds: float,
    stop: Callable[[], bool] | None = None,
    import_first: Sequence[Path] = (),
) -> Ending:
    """Does the work in a new interpreter, whose output is kept for its last words.

    `seconds` and `stop` are those of `process.run`. The child imports from the folders
    `import_first`, and then from where this process does.
    """
    folders = [str(folder) for folder in import_first]
    env = dict(os.environ)
    if folders:
        inherited = [env["PYTHONPATH"]] if env.get("PYTHONPATH") else []
        env["PYTHONPATH"] = os.pathsep.join(folders + inherited)

    with process.unnamed_file() as file:
        order = base64.b64encode(pickle.dumps((work, file.fileno(), os.getpid()))).decode()
        command = [sys.executable, "-c", _START, order, *folders, *sys.path]
        outcome = process.run(command, seconds, env, stop, pass_fds=[file.fileno()])
        entries = list(_Journal(file.fileno()).new_entries())
    last = entries[-1] if entries else _Entry("starting", None)
    return Ending(last.is_result, last.step, last.value, outcome)


def flush() -> None:
    """Python's streams and C's."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    ctypes.CDLL(None).fflush(None)


def _serve_in_fork(work: Work, journal: _Journal, parent: int) -> NoReturn:
    """Never returns to the parent's code, nor runs its handlers for the exit."""
    status = 1
    try:
        _serve(work, journal, parent)
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except Exception:
        traceback.print_exc()
    finally:
        try:
            flush()
        finally:
            os._exit(status & 0xFF)


def _status(pid: int, seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended or time.monotonic() >= deadline:
            return os.waitstatus_to_exitcode(status) if ended else None
        time.sleep(_POLL_SECONDS)


def follow(work: Work, seconds: float) -> Generator[Any, None, process.Outcome]:
    """Yields each value that the work tells in a fork, and returns how that process ended.

    The `seconds` start again after each value.
    """
    with process.unnamed_file() as file:
        journal, parent, status = _Journal(file.fileno()), os.getpid(), None
        flush()  # Or the fork would print it again.
        # Not through multiprocessing, which lets none of its workers have a child.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About the parent's threads, which it does not use.
            pid = os.fork()
        if pid == 0:
            _serve_in_fork(work, journal, parent)
        try:
            deadline = time.monotonic() + seconds
            while status is None and time.monotonic() < deadline:
                status = _status(pid, _POLL_SECONDS)  # Before reading, so that no entry is missed.
                for entry in journal.new_entries():
                    if not entry.is_result:
                        yield entry.value
                    deadline = time.monotonic() + seconds
        finally:
            if status is None:
                os.kill(pid, signal.SIGKILL)
                _status(pid, process.SECONDS_TO_DIE)
    return process.Outcome(status, "", seconds)
