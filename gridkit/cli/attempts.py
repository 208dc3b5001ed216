"""What `install` and `rebuild` share: building an extension, and the report of it."""

import argparse
import shlex
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from gridkit.base.findings import Cure, Finding
from gridkit.cli import output
from gridkit.extensions.install import batch, sources
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pipeline import Outcome
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.install.targets import Wanted
from gridkit.extensions.plan import Setup


def add_wheel_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wheel-dir", metavar="DIR", help="keep the checked wheel in this folder")


def _worded(finding: Finding) -> Finding:
    fix = finding.fix
    if Cure.MEND_PROJECT in finding.cure:
        fix = "The project causes this: look at its source, its setup.py and any prebuilt binaries."
    if Cure.ALLOW_PARTIAL in finding.cure:
        fix += " To install the rest, add --allow-partial."
    if Cure.ALLOW_REPAIRS in finding.cure:
        fix += " Or leave out --no-repair."
    return replace(finding, fix=fix)


def run(out: Console, wanted: Wanted, setup: Setup) -> list[Outcome]:
    with output.progress() as progress:
        outcomes = batch.install(wanted, setup, progress)
    for outcome in outcomes:
        if len(outcomes) > 1:
            out.print(f"\n{output.printable(outcome.order.target)}", style="bold")
        _print_text(out, outcome, outcome.order)
    if len(outcomes) > 1:
        _print_summary(out, outcomes)
    return outcomes


def _print_summary(out: Console, outcomes: list[Outcome]) -> None:
    out.print()
    targets = [output.printable(outcome.order.target) for outcome in outcomes]
    for outcome, target in zip(outcomes, targets, strict=True):
        state = ("FAILED", "bold red") if outcome.has_failed else ("left out", "yellow")
        word, style = ("installed", "green") if outcome.installed else state
        errors = dict.fromkeys(str(f.code) for f in outcome.findings if f.is_error)
        name = " ".join((outcome.wheel or "").split("-")[:2])
        detail = ", ".join(errors) or name + ", from the cache" * outcome.is_from_cache
        width = min(max(map(len, targets)), 50)
        out.print(
            Text(word.ljust(9), style), f"{target:<{width}}  {output.printable(detail)}".rstrip()
        )


def to_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "installed": outcome.installed,
        "from_cache": outcome.is_from_cache,
        "log": outcome.log and str(outcome.log),
        "extensions": list(map(asdict, outcome.extensions)),
        "repairs": list(map(asdict, outcome.repairs)),
        "patch": outcome.patch and str(outcome.patch),
        "wheel": outcome.kept and str(outcome.kept),
        "findings": [asdict(_worded(f)) | {"line": f.line} for f in outcome.findings],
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


def _print_text(out: Console, outcome: Outcome, order: Order) -> None:
    print_repairs(out, outcome.repairs, "repaired")
    if outcome.patch:
        _print_patch(out, outcome.patch, order)
    for item in outcome.extensions:
        out.print(output.printable(f"{item.path}: {item.holds}"))
    for finding in outcome.findings:
        output.print_findings(out, [_worded(finding)], finding.line)
    if outcome.kept:
        out.print(output.printable(f"The wheel is kept as {outcome.kept}"))
    how = ", as editable" * order.editable + ", from the cache" * outcome.is_from_cache
    done = Text(f"Installed {outcome.wheel or 'them'}{how}.", "bold green")
    out.print(
        done if outcome.installed else Text("Nothing was installed.", "bold red"),
        output.printable(f"The log is {outcome.log}"),
    )
