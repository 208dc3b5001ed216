"""`gridkit rebuild NAME...` and `--all`, which build other people's extensions again."""

import argparse
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import parse_wheel_filename
from rich.console import Console
from rich.text import Text

from gridkit.base.findings import Code, Finding, FindingError, UsageError, Word
from gridkit.cli import attempts, options, output
from gridkit.extensions.install import rebuilding
from gridkit.extensions.install.pipeline import Attempt
from gridkit.extensions.plan import Setup
from gridkit.extensions.settings import prepare
from gridkit.system.machine.arch import Arch, format_list
from gridkit.system.python import installed, interpreter
from gridkit.system.python.installed import Package


class Status(Word):
    REBUILT = "rebuilt"
    FITS = "fits"
    FAILED = "failed"


_SUMMARY = {
    Status.REBUILT: ("Rebuilt:", "bold green"),
    Status.FITS: ("Built already:", "bold green"),
    Status.FAILED: ("FAILED, and left as it was:", "bold red"),
}


@dataclass
class Outcome:
    name: str
    status: Status = Status.FAILED
    source: str | None = None
    attempt: Attempt | None = None
    findings: list[Finding] = field(default_factory=list)  # Beyond the attempt's.

    def to_json(self) -> dict[str, Any]:
        report: dict[str, Any] = {"name": self.name, "status": self.status, "source": self.source}
        report |= {"installed": False, "log": None, "patch": None, "wheel": None}
        report |= {"extensions": [], "repairs": [], "findings": []}
        if self.attempt:
            report |= attempts.to_json(self.attempt)
        report["findings"] += map(asdict, self.findings)
        return report


@dataclass
class Rebuilder:
    out: Console
    planned: Setup  # Of a dry run, so that nothing is fetched for what fits already.
    equipped: Callable[[], Setup]
    force: bool
    wheel_dir: Path | None
    gpus: Sequence[Arch]  # Those that the user named.

    def _build(self, package: Package, outcome: Outcome) -> None:
        origin = rebuilding.origin_of(package)
        outcome.source = origin.source
        if not self.force and rebuilding.fits(package, origin, self.planned):
            outcome.status = Status.FITS
            return
        order = replace(rebuilding.order_for(package, origin, self.gpus), wheel_dir=self.wheel_dir)
        self.out.print(output.printable(f"Building {package.name} from {order.target}"))
        if again := [f"{n}={value}" for n, value in order.switches.items() if n not in os.environ]:
            self.out.print(output.printable(f"As at its install: {' '.join(again)}"))
        if unset := [n for n in origin.withheld if not n.startswith("-") and n not in os.environ]:
            message = f"it was built with {', '.join(unset)} set, which its record leaves out."
            fix = "If the build depends on that, set it and rebuild with --force."
            outcome.findings.append(Finding.warning(Code.SETTING, package.name, message, fix))
        outcome.attempt = attempt = attempts.run(order, self.equipped())
        attempts.print_text(self.out, attempt, order)
        if attempt.installed and attempt.wheel:
            if (built := parse_wheel_filename(attempt.wheel)[0]) != package.name:
                message = f"its source now builds {built}, which was installed beside it."
                fix = "Uninstall the one that you do not want."
                raise FindingError(Finding.error(Code.NOT_INSTALLED, package.name, message, fix))
            outcome.status = Status.REBUILT
        elif origin.redacted:
            message = "the record leaves out the password, token or query of a URL."
            fix = "If pip needs it, put it in ~/.netrc, or give the whole URL to `gridkit install`."
            outcome.findings.append(Finding.note(Code.SETTING, package.name, message, fix))

    def rebuild(self, package: Package) -> Outcome:
        outcome = Outcome(package.name)
        try:
            self._build(package, outcome)
        except FindingError as error:
            outcome.findings += error.findings
        output.print_findings(self.out, outcome.findings)
        return outcome


def _print_summary(out: Console, outcomes: list[Outcome]) -> None:
    for status, (label, style) in _SUMMARY.items():
        if names := [outcome.name for outcome in outcomes if outcome.status is status]:
            out.print(Text(label, style), output.printable(", ".join(names)))
    if any(outcome.status is Status.FITS for outcome in outcomes):
        out.print("To compile all the same, add --force.")
    if not outcomes:
        out.print("Nothing to rebuild: no package here came through `gridkit install`.")


def run(args: argparse.Namespace) -> int:
    gpus, out = options.gpus(args), output.console(stderr=args.json)
    packages = installed.packages(interpreter.examine().sites)
    chosen = rebuilding.recorded(packages) if args.all else rebuilding.named(args.names, packages)
    wheel_dir = attempts.wheel_dir(args.wheel_dir)
    # A wheel that is asked for must be built.
    force = args.force or wheel_dir is not None

    planned, outcomes = None, []
    findings: list[Finding] = []
    if chosen:
        try:
            planned = prepare(gpus, lambda text: None, dry_run=True)
            findings += planned.notices
        except UsageError:
            raise
        except FindingError as error:
            findings += error.findings
            outcomes = [Outcome(package.name) for package in chosen]
    if planned:
        built_for = format_list(planned.targets) or "the CPU only"
        torch = planned.python.torch
        output.print_fields(out, {"torch": torch.version if torch else "", "Build for": built_for})
        equipped = functools.cache(lambda: prepare(gpus, out.print, is_install=True))
        rebuilder = Rebuilder(out, planned, equipped, force, wheel_dir, gpus)
        outcomes = [rebuilder.rebuild(package) for package in rebuilding.in_order(chosen)]
    if args.all:
        findings += rebuilding.left_out(packages, planned)

    output.print_findings(out, findings)
    _print_summary(out, outcomes)
    ok = all(outcome.status is not Status.FAILED for outcome in outcomes)
    if args.json:
        report = {"schema": 1, "ok": ok, "packages": [each.to_json() for each in outcomes]}
        output.print_json(report | {"findings": list(map(asdict, findings))})
    return 0 if ok else 1
