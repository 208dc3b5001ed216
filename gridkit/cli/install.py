"""Build someone else's extension with the right toolchain, check it, and then install it."""

import argparse
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from gridkit.cli import options, output
from gridkit.errors import Code, Finding, UsageError
from gridkit.extensions import pipeline, sources
from gridkit.extensions.order import Order
from gridkit.extensions.settings import Setup, prepare
from gridkit.toolchain import choice
from gridkit.toolchain.arch import format_list
from gridkit.toolchain.parts import Cuda


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after -- go to pip."
    parser.add_argument("target", metavar="PATH_OR_REQUIREMENT")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and change nothing")
    options.add_gpu(parser, "build")


def _plan(setup: Setup) -> dict[str, Any]:
    plan = setup.plan
    versions = [need.part.version for need in plan.fetch if isinstance(need.part, Cuda)]
    fetched = {"version": str(versions[0]), "nvcc": None} if versions else None
    return {
        "torch": setup.python.torch and setup.python.torch.version,
        "arch_list": format_list(plan.targets),
        "toolkit": plan.toolkit.to_json() if plan.toolkit else fetched,
        "fetch": [f"{part} from {part.source}" for part, _ in choice.needs(setup.facts)],
        "jobs": plan.jobs,
        "variables": setup.variables,
    }


def _print_plan(out: Console, plan: dict[str, Any]) -> None:
    toolkit = plan["toolkit"] or {}
    where = toolkit.get("nvcc") or "to be fetched"
    fields = {
        "torch": plan["torch"],
        "Build for": plan["arch_list"] or "the CPU only",
        "Toolkit": toolkit and f"CUDA {toolkit['version']}, {where}",
        "Compiler": toolkit.get("host_compiler"),
        "To fetch": ", ".join(plan["fetch"]),
        "Jobs": str(plan["jobs"]),
    }
    output.print_fields(out, fields)


def _print_attempt(out: Console, attempt: pipeline.Attempt) -> None:
    for item in attempt.extensions:
        out.print(output.printable(f"{item.path}: {item.holds}"))
    for finding, line in attempt.findings:
        output.print_findings(out, [finding], line)
    done = Text(f"Installed {attempt.wheel}.", "bold green")
    out.print(
        done if attempt.installed else Text("Nothing was installed.", "bold red"),
        f"The log is {attempt.log}",
    )


def run(args: argparse.Namespace) -> int:
    if {"-e", "--editable"} & {word.partition("=")[0] for word in args.passed_on}:
        message, fix = (
            "it installs a wheel, which cannot be editable.",
            'eval "$(gridkit env)" && pip install --no-build-isolation -e .',
        )
        raise UsageError(Finding.error(Code.SETTING, "gridkit install", message, fix))
    sources.local_project(args.target)
    out = output.console(stderr=args.json)
    setup = prepare(options.gpus(args), out.print, args.dry_run)
    plan = _plan(setup)
    report = {"schema": 1, "plan": plan, "installed": False}
    findings = list(map(asdict, setup.plan.notices))
    _print_plan(out, plan)
    output.print_findings(out, setup.plan.notices)
    if args.dry_run:
        for name, value in setup.variables.items():
            out.print(output.printable(f"  {name}={value}"))
    else:
        with output.progress() as progress:
            attempt = pipeline.install(Order(args.target, tuple(args.passed_on)), setup, progress)
        _print_attempt(out, attempt)
        findings += [asdict(finding) | {"line": line} for finding, line in attempt.findings]
        extensions = list(map(asdict, attempt.extensions))
        report |= {
            "installed": attempt.installed,
            "log": str(attempt.log),
            "extensions": extensions,
        }
    if args.json:
        output.print_json(report | {"findings": findings})
    return 0 if args.dry_run or report["installed"] else 1
