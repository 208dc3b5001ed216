"""Say whether each CUDA extension can run here, and how to fix those that cannot."""

import argparse
import re
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gridkit.base.findings import Code, Finding, Severity, UsageError
from gridkit.cli import options, output
from gridkit.diagnose.doctor.observe import observe
from gridkit.diagnose.doctor.report import Diagnosis, judge
from gridkit.system.binary.coverage import Runs
from gridkit.system.machine import releases, reports
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version
from gridkit.system.python.torch_build import TorchBuild

_VERDICTS = {
    Runs.NATIVE: ("native", "green"),
    Runs.PTX: ("through PTX", "cyan"),
    Runs.PARTLY: ("ONLY IN PART", "bold red"),
    Runs.NO: ("CANNOT RUN", "bold red"),
    Runs.CPU_ONLY: ("CPU only", "dim"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "a package, a binary, a wheel or a folder (default: the whole environment)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=what)
    options.add_gpu(parser, "judge")
    parser.add_argument(
        "--driver", metavar="VERSION", help="judge for this driver, such as 550.54.14"
    )
    text = "judge for the machines in this saved report, as for a TARGET that ends in .json"
    parser.add_argument("--report", action="append", default=[], metavar="FILE", help=text)
    parser.add_argument("--python", metavar="PATH", help="examine this interpreter or environment")


def _driver(typed: str) -> Machine:
    """nvidia-smi prints both the driver's version and its CUDA version, so either is taken."""
    text = typed.strip().strip("\"'").lower().removeprefix("r")
    if re.fullmatch(r"[3-9]\d\d(\.\d+){0,2}", text, re.ASCII):
        return Machine(cuda=releases.cuda_of_driver(int(text[:3])), driver_version=text)
    if re.fullmatch(r"1\d\.\d", text, re.ASCII):
        return Machine(cuda=Version.parse(text))
    message = f"expected a version such as 550.54.14, found {typed!r}."
    raise UsageError(Finding.error(Code.SETTING, "--driver", message, "nvidia-smi prints it."))


def _reported(names: list[str]) -> Machine:
    machine, warnings = reports.read(names)
    output.print_findings(output.console(stderr=True), warnings)
    if names and not machine.gpus:
        message, fix = "expected a GPU in these reports, found none.", "Or name one with --gpu."
        raise UsageError(Finding.error(Code.SETTING, ", ".join(names), message, fix))
    return machine


def _target(args: argparse.Namespace, saved: list[str]) -> Machine | None:
    reported = _reported(saved)
    gpus = (*reported.gpus, *(Gpu("", capability) for capability in options.gpus(args)))
    if args.driver is None and not gpus:
        return None
    driver = reported if args.driver is None else _driver(args.driver)
    return Machine(gpus, driver.cuda, driver.driver_version)


def _describe_torch(torch: TorchBuild | None) -> str:
    if torch is None:
        return "none"
    device = f"CUDA {torch.cuda}" if torch.cuda else "the CPU"
    return f"{torch.version}, for {device}"


def _print_setup(out: Console, report: Diagnosis) -> None:
    seen = report.seen
    parts = [str(gpu) for gpu in seen.machine.gpus]
    if seen.local or seen.machine.cuda:
        parts.append(seen.machine.driver_name)
    heading = "Machine" if seen.local else "Judged for"
    lines = {
        heading: ", ".join(parts),
        "libcuda": seen.machine.driver_library or "",
        "Python": str(seen.python.executable),
        "torch": _describe_torch(seen.python.torch),
    }
    if seen.tools:
        lines["Toolkits"] = ", ".join(map(str, seen.tools.toolkits)) or "none"
        lines["Compilers"] = ", ".join(map(str, seen.tools.compilers)) or "none"
    output.print_fields(out, lines)


def _table(report: Diagnosis) -> Table:
    capabilities = [str(gpu.capability) for gpu in report.seen.machine.kinds]
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Extension", overflow="fold", min_width=24)
    for heading in ("Holds", *(f"On {capability}" for capability in capabilities)):
        table.add_column(heading, overflow="fold")
    for item in report.extensions:
        name = f"{item.package}: {Path(item.path).name}" if item.package else Path(item.path).name
        verdicts = (Text(*_VERDICTS[item.runs[capability]]) for capability in capabilities)
        table.add_row(Text(output.printable(name)), Text(item.holds), *verdicts)
    return table


def run(args: argparse.Namespace) -> int:
    saved = [name for name in args.targets if name.lower().endswith(".json")]
    targets = [name for name in args.targets if name not in saved]
    report = judge(observe(targets, args.python, _target(args, saved + args.report)))
    if args.json:
        output.print_json(report.to_json())
    else:
        out = output.console()
        _print_setup(out, report)
        out.print(_table(report) if report.extensions else "No extension was found.")
        output.print_findings(out, report.findings)
        severities = [finding.severity for finding in report.findings]
        errors, warnings = severities.count(Severity.ERROR), severities.count(Severity.WARNING)
        counts = f"Errors: {errors}. Warnings: {warnings}."
        out.print(Text(counts, "bold green" if report.ok else "bold red"))
    return 0 if report.ok else 1
