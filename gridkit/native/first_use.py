"""GRIDKIT_REBUILD=1: one process rebuilds for a GPU that no binary covers, and the others wait."""

import json
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from gridkit.errors import Code, Finding, FindingError
from gridkit.toolchain import builds
from gridkit.toolchain.arch import format_list
from gridkit.toolchain.machine import Gpu

# The child must find the gridkit that this process did, whatever the current folder holds.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from gridkit.cli import main; sys.exit(main())"
)

# A program that catches the error must not compile again at each operator.
_failures: dict[str, list[Finding]] = {}


def _run(gpus: Sequence[Gpu], wanted: str) -> list[Finding]:
    """The errors of `gridkit rebuild`, whose progress goes to this process's standard error."""
    print(f"gridkit: rebuilding for {wanted}, as GRIDKIT_REBUILD asks", file=sys.stderr, flush=True)
    search = json.dumps([str(folder) for folder in sys.path])
    command = [sys.executable, "-c", _START, search, "rebuild", "--json", "--gpu", wanted]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if done.returncode == 0:
        return []
    try:
        findings = [Finding.from_json(fields) for fields in json.loads(done.stdout)["findings"]]
    except ValueError:
        message = f"the rebuild ended with status {done.returncode}."
        fix = f"For the cause, run: {builds.command(gpus)}"
        return [Finding.error(Code.BUILD_PROCESS, "GRIDKIT_REBUILD", message, fix)]
    return [finding for finding in findings if finding.is_error]


def _read(note: Path) -> str:
    try:
        return note.read_text()
    except OSError:
        return ""


def _attempt(shelf: Path, gpus: Sequence[Gpu], wanted: str, cured: Callable[[], bool]) -> None:
    # A failure is left in a note, so that the ranks that waited for it do not each repeat it.
    note = shelf / f"failed-{wanted.replace(';', '_')}.json"
    before_waiting = _read(note)
    with builds.locked(shelf / "first-use"):
        if cured():
            return
        after_waiting = _read(note)
        if after_waiting and after_waiting != before_waiting:
            raise FindingError(*map(Finding.from_json, json.loads(after_waiting)["findings"]))
        if errors := _run(gpus, wanted):
            fields = {"attempt": uuid.uuid4().hex, "findings": list(map(asdict, errors))}
            draft = note.with_suffix(".draft")
            try:
                draft.write_text(json.dumps(fields))
                draft.replace(note)
            except OSError as error:
                errors += builds.unwritable(shelf, error).findings
            raise FindingError(*errors)


def rebuild(shelf: Path, gpus: Sequence[Gpu], cured: Callable[[], bool]) -> None:
    """`cured` tells whether another process has done it meanwhile."""
    wanted = format_list(sorted({gpu.capability for gpu in gpus}))
    if wanted in _failures:
        raise FindingError(*_failures[wanted])
    try:
        _attempt(shelf, gpus, wanted, cured)
    except FindingError as error:
        _failures[wanted] = list(error.findings)
        raise
