"""Build an extension, or all those of a repository, check them, and then install them."""

import argparse
import os
from dataclasses import asdict
from typing import Any

from rich.console import Console

from gridkit.base.cache import finding_for
from gridkit.base.findings import FindingError, UsageError
from gridkit.cli import attempts, options, output
from gridkit.extensions.install import dry_run, pins, sources, targets, wheel_cache
from gridkit.extensions.install.order import Order, check_pip_arguments, make_wheel_dir
from gridkit.extensions.install.pipeline import Outcome
from gridkit.extensions.install.targets import Wanted
from gridkit.extensions.plan import Setup
from gridkit.extensions.settings import prepare
from gridkit.system.machine.arch import format_list
from gridkit.toolchain import choice
from gridkit.toolchain.parts import Cuda

_NOTHING_BUILT: dict[str, Any] = {
    "installed": False,
    "repairs": [],
    "patch": None,
    "wheel": None,
    "findings": [],
    "projects": [],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after -- go to pip."
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="a repository or a project's folder, one setup.py, an archive, a URL or a requirement",
    )
    parser.add_argument(
        "-e",
        "--editable",
        action="append",
        nargs="?",
        default=[],
        metavar="FOLDER",
        help="put the binaries into this checkout, and import from there. Alone, for all targets",
    )
    parser.add_argument(
        "-r",
        "--requirement",
        action="append",
        default=[],
        metavar="FILE",
        help="install a requirements.txt, or the pip part of an environment.yml",
    )
    parser.add_argument("--no-cache", action="store_true", help="compile even what was kept")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and change nothing")
    options.add_gpu(parser, "build")
    attempts.add_wheel_dir(parser)
    parser.add_argument("--no-repair", action="store_true", help="build the source as it is")
    parser.add_argument(
        "--no-package-check",
        action="store_true",
        help="require only the binaries to import, and not the Python packages around them",
    )
    parser.add_argument(
        "--allow-partial",
        action="store_true",
        help="install even if the build left out an extension or its CUDA code",
    )


def _plan(setup: Setup) -> dict[str, Any]:
    versions = [need.part.version for need in setup.fetch if isinstance(need.part, Cuda)]
    fetched = {"version": str(versions[0]), "nvcc": None} if versions else None
    return {
        "torch": setup.python.torch and setup.python.torch.version,
        "arch_list": format_list(setup.targets),
        "toolkit": setup.toolkit.to_json() if setup.toolkit else fetched,
        "fetch": [f"{part} from {part.source}" for part, _ in choice.needs(setup.facts)],
        "jobs": setup.jobs,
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


def _print_targets(out: Console, wanted: Wanted) -> None:
    for order in wanted.orders:
        if order.only_if_extension or len(wanted.orders) > 1:
            how = ", as editable" * order.editable + ", if it is an extension" * order.is_optional
            output.print_fields(out, {"Install": order.target + how})
        elif not sources.local_project(order.target) and not os.path.isfile(order.identity):
            out.print(
                "That is no file or folder here, so pip will fetch it as a requirement or URL."
            )
    if wanted.named:
        output.print_fields(out, {"Packages": ", ".join(pins.parsed(n).name for n in wanted.named)})


def _dry_run(out: Console, wanted: Wanted, setup: Setup) -> list[dict[str, Any]]:
    for name, value in setup.variables.items():
        out.print(output.printable(f"  {name}={value}"))
    rows = []
    for order in wanted.orders:
        foreseen = dry_run.foresee(order, setup)
        verb = f"{output.printable(order.label)}: " * (len(wanted.orders) > 1) + "would repair"
        attempts.print_repairs(out, foreseen, verb)
        repairs = list(map(asdict, foreseen))
        rows.append({"target": order.target, **attempts.to_json(Outcome()), "repairs": repairs})
    return rows


def _report(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The first project's fields, with the lists of all."""
    report = _NOTHING_BUILT | (rows[0] if rows else {}) | {"projects": rows}
    report.pop("target", None)
    for name in ("repairs", "extensions", "findings"):
        report[name] = [item for row in rows for item in row[name]]
    failed = any(finding["severity"] == "error" for finding in report["findings"])
    return report | {"installed": any(row["installed"] for row in rows) and not failed}


def run(args: argparse.Namespace) -> int:
    try:
        return _run(args)
    except (FindingError, OSError) as error:
        if args.json and not isinstance(error, UsageError):
            findings = [finding_for(error)] if isinstance(error, OSError) else error.findings
            report = {"plan": None, **_NOTHING_BUILT}
            output.print_json(report | {"findings": list(map(asdict, findings))})
        raise


def _run(args: argparse.Namespace) -> int:
    check_pip_arguments(args.passed_on)
    wheel_cache.most_bytes()  # A bad setting is told before anything compiles.
    gpus = options.gpus(args)
    template = Order(
        "",
        tuple(args.passed_on),
        repair=not args.no_repair,
        check_packages=not args.no_package_check,
        allow_partial=args.allow_partial,
        editable=None in args.editable,
        use_cache=not args.no_cache and "--no-cache-dir" not in args.passed_on,
    )
    editables = [folder for folder in args.editable if folder is not None]
    wanted = targets.wanted(template, args.targets, editables, args.requirement)
    wanted = wanted.keeping_wheels_in(make_wheel_dir(args.wheel_dir, args.dry_run))
    out = output.console(stderr=args.json)
    _print_targets(out, wanted)
    setup = prepare(gpus, out.print, args.dry_run, is_install=True)
    plan, notices = _plan(setup), [*setup.notices, *wanted.notes]
    _print_plan(out, plan)
    if args.dry_run:
        notices += pins.without(wanted.named, "the requirements")[1]
    output.print_findings(out, notices)
    if args.dry_run:
        rows, is_done = _dry_run(out, wanted, setup), True
    else:
        outcomes = attempts.run(out, wanted, setup)
        rows = [{"target": each.order.target, **attempts.to_json(each)} for each in outcomes]
        # What compiles only as it runs has no row, and that is no failure.
        is_done = not outcomes or _report(rows)["installed"]
    if args.json:
        report = _report(rows)
        findings = [*map(asdict, notices), *report["findings"]]
        output.print_json({"plan": plan, **report, "findings": findings})
    return 0 if is_done else 1
