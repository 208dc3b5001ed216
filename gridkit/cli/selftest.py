"""Run the kernels, and compare each GPU with the CPU and the CPU with plain PyTorch."""

import argparse
import os
import re
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gridkit.cli import output
from gridkit.errors import Code, Finding, UsageError

if TYPE_CHECKING:
    from gridkit.selftest.checks import Check
    from gridkit.selftest.report import Report


_TIMEOUT = 120


def _seconds(typed: str) -> float:
    number = re.fullmatch(r"\s*(\d+\.?\d*)\s*(s?|m|min)\s*", typed, re.ASCII)
    if not number or not 0 < float(number[1]) < 1e6:
        raise argparse.ArgumentTypeError(f"expected seconds above 0, such as 60, found {typed!r}")
    return float(number[1]) * (60 if number[2].startswith("m") else 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--thorough", action="store_true", help="add large and awkward shapes")
    parser.add_argument("--require-gpu", action="store_true", help="fail unless a GPU is verified")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"report a hang after this long (under torchrun or srun: {_TIMEOUT})",
    )
    together = parser.add_mutually_exclusive_group()
    together.add_argument(
        "--all-reduce", action="store_true", help="also sum over all ranks, with NCCL or gloo"
    )
    together.add_argument("--local", action="store_true", help="ignore torchrun and srun")


def _print_setup(out: Console, report: "Report") -> None:
    lines = {"Machine": ", ".join(map(str, [*report.machine.gpus, report.machine.driver_name]))}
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


def _print_ranks(report: dict[str, Any]) -> None:
    from gridkit.selftest.cluster.summary import ASPECTS, listed, spans

    out = output.console()
    for number, group in enumerate(report["groups"]):
        count, passed = len(group["nodes"]), group["status"] == "ok"
        heading = (
            f"{count} node{'s' * (count > 1)}: {listed(group['nodes'])} ({spans(group['ranks'])})"
        )
        status = Text("passed", "green") if passed else Text(group["status"].upper(), "bold red")
        out.print(output.printable(heading), status)
        shown = group["differs"] if number else ASPECTS
        output.print_fields(out, {f"  {ASPECTS[aspect]}": group[aspect] for aspect in shown})
    output.print_findings(out, (Finding(**fields) for fields in report["findings"]))
    _print_verdict(out, report["ok"], report["message"])


def _print_verdict(out: Console, passed: bool, message: str) -> None:
    verdict = Text("Passed.", "bold green") if passed else Text("FAILED.", "bold red")
    out.print(verdict, output.printable(message))


def run(args: argparse.Namespace) -> int:
    from gridkit.selftest import through_torch
    from gridkit.selftest.cluster import gather, launch, tasks

    if not args.local and (place := launch.detect(os.environ)):
        timeout = args.timeout or _TIMEOUT * (5 if args.thorough else 1)
        options = gather.Options(args.thorough, args.require_gpu, args.all_reduce, timeout)
        return (
            0 if gather.run(place, options, output.print_json if args.json else _print_ranks) else 1
        )
    if args.all_reduce:
        message = "expected to run under torchrun or srun, and found neither."
        fix = "Run: torchrun --nproc-per-node gpu -m gridkit.selftest --all-reduce"
        raise UsageError(Finding.error(Code.SETTING, "--all-reduce", message, fix))
    if args.timeout:
        report = tasks.run_kernels(args.thorough, args.require_gpu, None, args.timeout)[0]
    else:
        with output.progress() as progress:
            report = through_torch.run(args.thorough, args.require_gpu, progress)
    if args.json:
        output.print_json(report.to_json())
    else:
        out = output.console()
        _print_setup(out, report)
        if report.checks:
            out.print(_table(report))
        output.print_findings(out, report.findings)
        _print_verdict(out, not report.errors, report.message)
    return 1 if report.errors else 0
