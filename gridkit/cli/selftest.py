"""Run the kernels, and compare each GPU with the CPU and the CPU with plain PyTorch."""

import argparse
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gridkit.cli import output

if TYPE_CHECKING:
    from gridkit.selftest.checks import Check
    from gridkit.selftest.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--thorough", action="store_true", help="add large and awkward shapes")
    parser.add_argument("--require-gpu", action="store_true", help="fail unless a GPU is verified")


def _print_setup(out: Console, report: "Report") -> None:
    lines = {"Machine": ", ".join(map(str, [*report.driver.gpus, report.driver]))}
    if report.torch:
        lines["torch"] = str(report.torch["version"])
    if build := report.build:
        toolkit = build.plan["toolkit"]
        cuda = toolkit and f"{build.plan['arch_list']} with CUDA {toolkit['version']}"
        lines["Built for"] = f"{cuda or 'the CPU only'}, by {build.plan['compiler']}"
        lines["Because"] = "; ".join(dict.fromkeys(build.plan["reasons"].values()))
        lines["At install"] = build.selftest["message"]
    output.print_fields(out, lines)
    output.print_findings(out, build.notices if build else ())


def _largest(checks: list["Check"]) -> Text:
    if not checks:
        return Text("not run", "dim")
    error = f"{max(check.error for check in checks):.1e}"
    failed = any(check.failure for check in checks)
    return Text(f"FAIL {error}", "bold red") if failed else Text(error, "green")


def _table(report: "Report") -> Table:
    from gridkit.selftest.checks import CPU

    table = Table(
        "Operator", "dtype", "CPU vs twin", "GPU vs CPU", "Tolerance", box=box.SIMPLE_HEAD
    )
    rows: dict[tuple[str, str], list[Check]] = {}
    for check in report.checks:
        rows.setdefault((check.name, check.dtype), []).append(check)
    for (name, dtype), checks in rows.items():
        on_cpu = [check for check in checks if check.device.startswith(CPU)]
        on_gpus = [check for check in checks if check not in on_cpu]
        table.add_row(
            name, dtype, _largest(on_cpu), _largest(on_gpus), f"{checks[0].tolerance:.1e}"
        )
    return table


def run(args: argparse.Namespace) -> int:
    from gridkit.selftest import installed

    with output.progress() as progress:
        report = installed.run(args.thorough, args.require_gpu, progress)
    if args.json:
        output.print_json(report.to_json())
    else:
        out = output.console()
        _print_setup(out, report)
        if report.checks:
            out.print(_table(report))
        output.print_findings(out, report.findings)
        verdict = Text("FAILED.", "bold red") if report.errors else Text("Passed.", "bold green")
        out.print(verdict, report.message)
    return 1 if report.errors else 0
