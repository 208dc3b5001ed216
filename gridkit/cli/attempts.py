"""What `install` and `rebuild` share: building an extension, and the report of it."""

import argparse
import os
import shlex
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.cli import output
from gridkit.diagnose.explain.rules.common import REBUILD
from gridkit.extensions.install import pipeline, sources
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pipeline import Attempt, Shown
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.plan import Setup
from gridkit.system.python.commands import UNKNOWN_SOURCE


def add_wheel_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wheel-dir", metavar="DIR", help="keep the checked wheel in this folder")


def wheel_dir(typed: str | None, dry_run: bool = False) -> Path | None:
    """Makes the folder, except in a dry run. Raises UsageError if no wheel can be put there."""
    if typed is None:
        return None
    folder = Path(os.path.abspath(os.path.expanduser(typed)))
    try:
        if not typed:
            raise OSError(0, "the name is empty")
        if not dry_run:
            folder.mkdir(parents=True, exist_ok=True)
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        message = f"expected a folder that can be written to, found {typed!r}: {reason}."
        fix = "Give another folder. It is made if it does not exist."
        raise UsageError(Finding.error(Code.SETTING, "--wheel-dir", message, fix)) from None
    return folder


def _not_in_a_circle(finding: Finding, order: Order) -> Finding:
    """The usual cure for a bad binary is a new build, and this one has just been made."""
    fix = finding.fix
    if (UNKNOWN_SOURCE in fix or REBUILD in fix) and not order.target.endswith(".whl"):
        fix = "The project causes this: look at its source, its setup.py and any prebuilt binaries."
    if finding.is_error and not order.repair:
        fix += " Or leave out --no-repair."
    return replace(finding, fix=fix)


def run(order: Order, setup: Setup) -> Attempt:
    with output.progress() as progress:
        attempt = pipeline.install(order, setup, progress)
    shown = [Shown(_not_in_a_circle(finding, order), line) for finding, line in attempt.findings]
    return replace(attempt, findings=shown)


def to_json(attempt: Attempt) -> dict[str, Any]:
    return {
        "installed": attempt.installed,
        "log": str(attempt.log),
        "extensions": list(map(asdict, attempt.extensions)),
        "repairs": list(map(asdict, attempt.repairs)),
        "patch": attempt.patch and str(attempt.patch),
        "wheel": attempt.kept and str(attempt.kept),
        "findings": [asdict(finding) | {"line": line} for finding, line in attempt.findings],
    }


def print_repairs(out: Console, repairs: Iterable[Repair], verb: str) -> None:
    for repair in repairs:
        out.print(Text(f"{verb} [{repair.name}]", "cyan"), output.printable(repair.why))
        if repair.files:
            label = "Edits" if repair.edited else "For"
            out.print(output.printable(f"  {label}: {', '.join(repair.files)}"))


def _print_patch(out: Console, patch: Path, order: Order) -> None:
    project = sources.local_project(order.target)
    folder = f"-d {shlex.quote(str(project.resolve()))} " if project else ""
    where = "the source, or send them upstream" if project else "a checkout, run in its folder"
    out.print(f"The edits were made on a copy. To make them in {where}:")
    out.print(output.printable(f"  patch -p1 --binary {folder}< {shlex.quote(str(patch))}"))


def print_text(out: Console, attempt: Attempt, order: Order) -> None:
    print_repairs(out, attempt.repairs, "repaired")
    if attempt.patch:
        _print_patch(out, attempt.patch, order)
    for item in attempt.extensions:
        out.print(output.printable(f"{item.path}: {item.holds}"))
    for finding, line in attempt.findings:
        output.print_findings(out, [finding], line)
    if attempt.kept:
        out.print(output.printable(f"The wheel is kept as {attempt.kept}"))
    done = Text(f"Installed {attempt.wheel}.", "bold green")
    out.print(
        done if attempt.installed else Text("Nothing was installed.", "bold red"),
        output.printable(f"The log is {attempt.log}"),
    )
