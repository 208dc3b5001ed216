"""GRIDKIT_REBUILD=1: one process rebuilds for a GPU that no binary covers, and the others wait."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from gridkit.base import environment
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build import loader, store
from gridkit.system.machine.arch import format_list, parse_list
from gridkit.system.machine.gpus import Gpu, Machine

# The child must find the gridkit that this process did, whatever the current folder holds.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _rebuild; _rebuild()"

# A program that catches the error must not compile again at each operator.
_failures: dict[str, list[Finding]] = {}


def _rebuild() -> None:
    """The child's side. It prints the errors, and its progress goes to standard error."""
    from gridkit.build.rebuild import rebuild  # No other program needs the compilers' modules.

    errors: Sequence[Finding] = ()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            rebuild([target.arch for target in parse_list(sys.argv[1]).targets])  # type: ignore[union-attr]
    except FindingError as error:
        errors = error.findings
    print(json.dumps([asdict(finding) for finding in errors if finding.is_error]))


def _run(gpus: Sequence[Gpu], wanted: str) -> list[Finding]:
    """The errors of a rebuild, in a process of its own."""
    print(f"gridkit: rebuilding for {wanted}, as GRIDKIT_REBUILD asks", file=sys.stderr, flush=True)
    command = [sys.executable, "-c", _START, wanted, *map(str, sys.path)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if done.returncode == 0:
        return list(map(Finding.from_json, json.loads(done.stdout)))
    message = f"the rebuild ended with status {done.returncode}."
    fix = f"For the cause, run: {store.command(gpus)}"
    return [Finding.error(Code.BUILD_PROCESS, "GRIDKIT_REBUILD", message, fix)]


def _read(note: Path) -> str:
    try:
        return note.read_text()
    except OSError:
        return ""


def _attempt(shelf: Path, gpus: Sequence[Gpu], wanted: str, cured: Callable[[], bool]) -> None:
    # A failure is left in a note, so that the ranks that waited for it do not each repeat it.
    note = shelf / f"failed-{wanted.replace(';', '_')}.json"
    before_waiting = _read(note)
    with store.locked(shelf / "first-use"):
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
                errors += store.unwritable(shelf, error).findings
            raise FindingError(*errors)


def may_rebuild() -> bool:
    return not loader.is_on_trial() and bool(environment.switch(os.environ, "GRIDKIT_REBUILD"))


def rebuild_uncovered(gpus: Sequence[Gpu], machine: Machine) -> None:
    def uncovered(gpu: Gpu) -> bool:
        return store.choose(loader.cuda_builds(), gpu, machine) is None

    if not (lacking := list(filter(uncovered, gpus))):
        return
    wanted = format_list(sorted({gpu.capability for gpu in lacking}))
    if wanted in _failures:
        raise FindingError(*_failures[wanted])
    try:
        shelf = store.shelf(loader.package())
        _attempt(shelf, lacking, wanted, cured=lambda: not any(map(uncovered, lacking)))
    except FindingError as error:
        _failures[wanted] = list(error.findings)
        raise
