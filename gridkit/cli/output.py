"""Printing for people. Colour and animation appear only on a terminal."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from gridkit.base.findings import Finding, Severity
from gridkit.base.masking import masked
from gridkit.system.machine.reports import SCHEMA

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "yellow", Severity.NOTE: "cyan"}
_QUIET_SECONDS = 10


def console(stderr: bool = False) -> Console:
    # Names and messages come from outside, so they are never read as markup or wrapped.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    return masked(value) if isinstance(value, str) else value


def print_json(report: dict[str, Any]) -> None:
    """The report must follow gridkit/base/report.schema.json."""
    # In one write, so that the reports of several ranks mix as little as they can.
    sys.stdout.write(json.dumps({"schema": SCHEMA, **_masked(report)}, indent=2) + "\n")


def _spelled_out(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def printable(text: str) -> str:
    """Without secrets, and without control characters, with which a log could steer a terminal."""
    plain = "".join(map(_spelled_out, masked(text).replace("\t", " ")))
    encoding = sys.stdout.encoding or "ascii"
    return plain.encode(encoding, "backslashreplace").decode(encoding)


def print_fields(out: Console, fields: Mapping[str, str]) -> None:
    for label, text in fields.items():
        if text:
            out.print(f"{label + ':':<12}{printable(text)}")


def print_findings(out: Console, findings: Iterable[Finding], evidence: str = "") -> None:
    for finding in findings:
        label = Text(f"{finding.severity} [{finding.code}]", _STYLES[finding.severity])
        out.print(label, printable(f"{finding.subject}: {finding.message}"))
        for prefix, text in (("> ", evidence), ("Fix: ", finding.fix)):
            if text:
                out.print(f"  {prefix}{printable(text)}")


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Reports (step, done, total) on standard error: as a bar, or in a log as a few lines."""
    out = console(stderr=True)
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        last_line = time.monotonic()

        def update(step: str, done: int, total: int) -> None:
            nonlocal last_line
            step = printable(step)
            bar.update(task, description=step, completed=done, total=total)
            quarter = max(1, total // 4)
            is_due = done % quarter == 0 or time.monotonic() - last_line > _QUIET_SECONDS
            if not out.is_terminal and is_due:
                last_line = time.monotonic()
                out.print(f"[{done + 1}/{total}] {step}" if total > 1 else step)

        yield update
