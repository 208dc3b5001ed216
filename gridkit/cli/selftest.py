"""Run the kernels, and compare each GPU with the CPU and the CPU with plain PyTorch."""

import argparse
import os
import re
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.cli import output

if TYPE_CHECKING:
    from gridkit.build.check.checks import Check
    from gridkit.build.check.report import SelfTestReport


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


def _print_setup(out: Console, report: "SelfTestReport") -> None:
    lines = {"Machine": ", ".join(map(str, [*report.machine.gpus, report.machine.driver_name]))}
    if report.torch:
        lines["torch"] = str(report.torch["version"])
    if build := report.build:
        plan = build.plan
        target = "the CPU only"
        if plan.toolkit:
            target = f"{plan.arch_list} with CUDA {plan.toolkit.version}"
        lines["Built for"] = f"{target}, by {plan.compiler}"
        lines["Because"] = "; ".join(dict.fromkeys(plan.reasons.values()))
        rebuilt = [str(used.folder) for used in report.used.values() if used.rebuilt]
        lines["Rebuilt in"] = ", ".join(dict.fromkeys(rebuilt))
        lines["When built" if rebuilt else "At install"] = build.selftest.message
    output.print_fields(out, lines)
    output.print_findings(out, build.notices if build else ())


def _largest(checks: list["Check"]) -> Text:
    if not checks:
        return Text("not run", "dim")
    error = f"{max(check.error for check in checks):.1e}"
    failed = any(check.failure for check in checks)
    return Text(f"FAIL {error}", "bold red") if failed else Text(error, "green")


def _table(report: "SelfTestReport") -> Table:
    table = Table(
        "Operator", "dtype", "CPU vs twin", "GPU vs CPU", "Tolerance", box=box.SIMPLE_HEAD
    )
    tolerances = {(check.name, check.dtype): check.tolerance for check in report.checks}
    for row, tolerance in tolerances.items():
        on_cpu = [check for check in report.cpu_checks if (check.name, check.dtype) == row]
        on_gpus = [check for check in report.gpu_checks if (check.name, check.dtype) == row]
        table.add_row(*row, _largest(on_cpu), _largest(on_gpus), f"{tolerance:.1e}")
    return table


def _print_ranks(report: dict[str, Any]) -> None:
    from gridkit.selftest.cluster.statuses import RankStatus
    from gridkit.selftest.cluster.summary import ASPECTS, listed, spans

    out = output.console()
    for number, group in enumerate(report["groups"]):
        count = len(group["nodes"])
        nodes = "1 node" if count == 1 else f"{count} nodes"
        heading = f"{nodes}: {listed(group['nodes'])} ({spans(group['ranks'])})"
        if group["status"] == RankStatus.OK:
            status = Text("passed", "green")
        else:
            status = Text(group["status"].upper(), "bold red")
        out.print(output.printable(heading), status)
        # The first group is described in full, and the others by how they differ from it.
        shown = ASPECTS if number == 0 else group["differs"]
        output.print_fields(out, {f"  {ASPECTS[aspect]}": group[aspect] for aspect in shown})
    output.print_findings(out, (Finding.from_json(fields) for fields in report["findings"]))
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
        show = output.print_json if args.json else _print_ranks
        passed = gather.run(place, options, show)
        return 0 if passed else 1
    if args.all_reduce:
        message = "expected to run under torchrun or srun, and found neither."
        fix = "Run: torchrun --nproc-per-node gpu -m gridkit.selftest --all-reduce"
        raise UsageError(Finding.error(Code.SETTING, "--all-reduce", message, fix))
    if args.timeout:
        report, _ = tasks.run_kernels(args.thorough, args.require_gpu, None, args.timeout)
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
