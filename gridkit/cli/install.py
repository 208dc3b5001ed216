"""Build someone else's extension with the right toolchain, check it, and then install it."""

import argparse
from dataclasses import asdict
from typing import Any

from rich.console import Console

from gridkit.base.cache import finding_for
from gridkit.base.findings import FindingError, UsageError
from gridkit.cli import attempts, options, output
from gridkit.extensions.install import dry_run, sources
from gridkit.extensions.install.order import Order, check_pip_arguments, make_wheel_dir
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
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after -- go to pip."
    parser.add_argument("target", metavar="PATH_OR_REQUIREMENT")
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


def _dry_run(out: Console, order: Order, setup: Setup) -> dict[str, Any]:
    for name, value in setup.variables.items():
        out.print(output.printable(f"  {name}={value}"))
    foreseen = dry_run.foresee(order, setup)
    attempts.print_repairs(out, foreseen, "would repair")
    return _NOTHING_BUILT | {"repairs": list(map(asdict, foreseen))}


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
    is_local = sources.is_local(args.target)
    gpus = options.gpus(args)
    order = Order(
        args.target,
        tuple(args.passed_on),
        repair=not args.no_repair,
        check_packages=not args.no_package_check,
        allow_partial=args.allow_partial,
        wheel_dir=make_wheel_dir(args.wheel_dir, args.dry_run),
    )
    out = output.console(stderr=args.json)
    if not is_local:
        out.print("That is no file or folder here, so pip will fetch it as a requirement or URL.")
    setup = prepare(gpus, out.print, args.dry_run, is_install=True)
    plan = _plan(setup)
    _print_plan(out, plan)
    output.print_findings(out, setup.notices)
    if args.dry_run:
        report = _dry_run(out, order, setup)
    else:
        report = attempts.to_json(attempts.run(out, order, setup))
    if args.json:
        findings = [*map(asdict, setup.notices), *report["findings"]]
        output.print_json({"plan": plan, **report, "findings": findings})
    return 0 if args.dry_run or report["installed"] else 1
