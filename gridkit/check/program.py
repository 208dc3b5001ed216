"""Runs the user's program under watch, until it ends or has made enough calls."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gridkit.base import process, startup
from gridkit.check.folder import Folder

VARIABLE = "_GRIDKIT_CHECK"


@dataclass(frozen=True)
class Program:
    words: Sequence[str]  # What follows `python`.
    most_bytes: int
    patience: float
    prints_to_stderr: bool


def _with_descendants(pid: int) -> list[int]:
    """It shares our process group, so that it can use the terminal."""
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(file.parent.name)] = int(file.read_bytes().rpartition(b")")[2].split()[1])
    found = [pid]
    for known in found:
        found += [child for child, parent in parents.items() if parent == known]
    return found


def _end(running: subprocess.Popen[bytes]) -> None:
    pids = _with_descendants(running.pid)
    # All stand still first, so that none reports another's death or starts it again.
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal_number)
    with contextlib.suppress(subprocess.TimeoutExpired):
        running.wait(process.SECONDS_TO_DIE)


def run(program: Program, folder: Folder) -> int | None:
    """Its exit status, or None if it was stopped, by us or by Ctrl-C."""
    request = {
        "folder": str(folder.path),
        "most_bytes": program.most_bytes,
        "patience": program.patience,
    }
    path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    # Compiled graphs would hide the calls. torch has had two names for this switch.
    eager = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
    env = os.environ | eager | startup.variables(VARIABLE, request, path)
    output = sys.stderr.fileno() if program.prints_to_stderr else None
    folder.calls.mkdir()
    running = subprocess.Popen([sys.executable, *program.words], env=env, stdout=output)
    try:
        while not folder.enough.exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return running.wait(0.05)
    except KeyboardInterrupt:  # The program got it too, and may be saving its work.
        running.wait()
    finally:
        if running.poll() is None:
            _end(running)
    return None
