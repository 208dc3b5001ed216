"""Compile gridkit's CUDA kernels, or installed extensions, for this torch and these GPUs."""

import argparse
import contextlib
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.text import Text

from gridkit.base.findings import Code, Finding, FindingError, UsageError
from gridkit.cli import attempts, options, output, rebuild_extensions

if TYPE_CHECKING:
    from gridkit.build.rebuild import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "an installed extension, by its package or module. Without one: gridkit's own kernels"
    parser.add_argument("names", nargs="*", metavar="NAME", help=text)
    text = "every extension that came through `gridkit install`"
    parser.add_argument("--all", action="store_true", help=text)
    options.add_gpu(parser, "build")
    attempts.add_wheel_dir(parser)
    parser.add_argument("--force", action="store_true", help="compile even if a build fits already")


def _print_text(result: "Result", findings: list[Finding]) -> None:
    out = output.console()
    for build in result.builds:
        plan = build.record.plan
        assert plan.toolkit
        fields = {
            "Built for": f"{plan.arch_list} with CUDA {plan.toolkit.version}",
            "Binary": str(build.binary),
            "Self-test": build.record.selftest.message,
        }
        output.print_fields(out, fields)
    if not result.builds:
        output.print_findings(out, findings)
        out.print(Text("FAILED.", "bold red"), "Nothing was kept.")
    elif result.compiled:
        out.print(Text("Rebuilt.", "bold green"))
    else:
        out.print(Text("Built already.", "bold green"), "To compile all the same, add --force.")


def _print_json(result: "Result", findings: list[Finding]) -> None:
    builds = [
        {"path": str(build.binary), "rebuilt": build.rebuilt, **asdict(build.record)}
        for build in result.builds
    ]
    report = {"ok": bool(builds), "compiled": result.compiled, "builds": builds}
    output.print_json(report | {"findings": list(map(asdict, findings))})


def run(args: argparse.Namespace) -> int:
    if args.names and args.all:
        message, fix = "expected names or --all, found both.", "Leave one of them out."
        raise UsageError(Finding.error(Code.SETTING, "gridkit rebuild", message, fix))
    if args.names or args.all:
        return rebuild_extensions.run(args)
    if args.wheel_dir is not None:
        message, fix = "gridkit's own rebuild makes no wheel.", "Name an extension, or add --all."
        raise UsageError(Finding.error(Code.SETTING, "--wheel-dir", message, fix))
    return _own_kernels(args)


def _own_kernels(args: argparse.Namespace) -> int:
    from gridkit.build.rebuild import Result, rebuild

    named = options.gpus(args)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The compilers' progress.
            result = rebuild(named, args.force)
        findings = list(result.builds[0].record.notices) if result.compiled else []
    except UsageError:
        raise
    except FindingError as error:
        result, findings = Result([], compiled=False), list(error.findings)
    show = _print_json if args.json else _print_text
    show(result, findings)
    return 0 if result.builds else 1
