"""`gridkit rebuild NAME...` and `--all`, which build other people's extensions again."""

import argparse
import functools
import os
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from gridkit.base.findings import Finding, FindingError, UsageError
from gridkit.cli import attempts, options, output
from gridkit.extensions.install import rebuilding
from gridkit.extensions.install.order import Order, make_wheel_dir
from gridkit.extensions.install.pipeline import Outcome
from gridkit.extensions.install.rebuilding import Rebuild, Status, rebuild
from gridkit.extensions.install.targets import Wanted
from gridkit.extensions.settings import prepare
from gridkit.system.machine.arch import format_list
from gridkit.system.python import installed, interpreter
from gridkit.system.python.installed import Package

_SUMMARY = {
    Status.REBUILT: ("Rebuilt:", "bold green"),
    Status.FITS: ("Built already:", "bold green"),
    Status.FAILED: ("FAILED, and left as it was:", "bold red"),
}


def _to_json(result: Rebuild) -> dict[str, Any]:
    report: dict[str, Any] = {"name": result.name, "status": result.status, "source": result.source}
    report |= dict.fromkeys(["installed", "log", "patch", "wheel"])  # For their order.
    report |= attempts.to_json(result.outcome)
    report["findings"] += map(asdict, result.findings)
    return report


def _print_summary(out: Console, results: list[Rebuild]) -> None:
    for status, (label, style) in _SUMMARY.items():
        if names := [result.name for result in results if result.status is status]:
            out.print(Text(label, style), output.printable(", ".join(names)))
    if any(result.status is Status.FITS for result in results):
        out.print("To compile all the same, add --force.")
    if not results:
        out.print("Nothing to rebuild: no package here came through `gridkit install`.")


def run(args: argparse.Namespace) -> int:
    gpus, out = options.gpus(args), output.console(stderr=args.json)
    packages = installed.packages(interpreter.examine().sites)
    chosen = rebuilding.recorded(packages) if args.all else rebuilding.named(args.names, packages)
    wheel_dir = make_wheel_dir(args.wheel_dir)
    equipped = functools.cache(lambda: prepare(gpus, out.print, is_install=True))

    def install(package: Package, order: Order) -> Outcome:
        out.print(output.printable(f"Building {package.name} from {order.target}"))
        if again := [f"{n}={value}" for n, value in order.switches.items() if n not in os.environ]:
            out.print(output.printable(f"As at its install: {' '.join(again)}"))
        return attempts.run(out, Wanted(order, [order]), equipped())[0]

    planned, results = None, []
    findings: list[Finding] = []
    try:
        planned = prepare(gpus, lambda text: None, dry_run=True) if chosen else None
    except UsageError:
        raise
    except FindingError as error:
        findings += error.findings
        results = [Rebuild(package.name) for package in chosen]
    if planned:
        findings += planned.notices
        built_for = format_list(planned.targets) or "the CPU only"
        torch = planned.python.torch
        output.print_fields(out, {"torch": torch.version if torch else "", "Build for": built_for})
        for package in rebuilding.in_order(chosen):
            results.append(rebuild(package, planned, install, gpus, args.force, wheel_dir))
            output.print_findings(out, results[-1].findings)
    if args.all:
        findings += rebuilding.left_out(packages, planned)

    output.print_findings(out, findings)
    _print_summary(out, results)
    ok = all(result.status is not Status.FAILED for result in results)
    if args.json:
        report = {"ok": ok, "packages": list(map(_to_json, results))}
        output.print_json(report | {"findings": list(map(asdict, findings))})
    return 0 if ok else 1
