"""Print the TORCH_CUDA_ARCH_LIST for this machine, or for those in saved reports."""

import argparse
import os
from dataclasses import asdict, replace

from gridkit.base.findings import Code, Finding, Severity
from gridkit.cli import output
from gridkit.system.machine import reports, torch_archs
from gridkit.system.machine.arch import Target, format_list, torch_accepts
from gridkit.toolchain.choice import choose
from gridkit.toolchain.facts import observe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "the output of `gridkit arch --json` or of the self-test on other machines, or -"
    parser.add_argument("reports", nargs="*", metavar="REPORT", help=what)
    parser.epilog = 'For another project: TORCH_CUDA_ARCH_LIST="$(gridkit arch)" pip install .'


def _rejected_by_torch(target: Target) -> Finding:
    message = 'torch.utils.cpp_extension rejects this entry with "Unknown CUDA arch".'
    fix = "For a project that builds with it, list the nearest older architecture, with +PTX."
    return Finding.warning(Code.ARCH_REQUEST, str(target), message, fix)


def run(args: argparse.Namespace) -> int:
    # The list is for any project, whatever gridkit's own build would do.
    machine, warnings = reports.read(args.reports) if args.reports else (None, [])
    facts = observe({**os.environ, "GRIDKIT_CUDA": "1"}, machine)
    choice = choose(facts)
    builder = torch_archs.installed()
    findings = [
        *warnings,
        *filter(None, [facts.machine.problem]),
        *choice.notices,
        *(need.note for need in choice.fetch),
        *(replace(problem, severity=Severity.WARNING) for problem in choice.problems),
        *(
            _rejected_by_torch(target)
            for target in choice.reasons
            if not torch_accepts(target.arch, builder)
        ),
    ]
    output.print_findings(output.console(stderr=True), findings)
    report = {
        "arch_list": format_list(choice.reasons),
        "reasons": {str(target): reason for target, reason in choice.reasons.items()},
        **facts.machine.to_json(),
        "toolkit": choice.toolkit and choice.toolkit.to_json(),
        "findings": [asdict(finding) for finding in findings],
    }
    if args.json:
        output.print_json(report)
    else:
        print(report["arch_list"])
    return 0
