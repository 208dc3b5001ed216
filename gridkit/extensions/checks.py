"""What a wheel must pass before it is installed."""

import io
import os
import re
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

from gridkit.diagnose.doctor.observe import observe
from gridkit.diagnose.doctor.report import Diagnosis, judge
from gridkit.diagnose.explain.engine import explain
from gridkit.errors import Code, Finding, Severity
from gridkit.extensions.plan import planned_machine
from gridkit.extensions.settings import Setup
from gridkit.toolchain import elf, process

_MODULE = re.compile(r"\w+\.(cpython-[\w-]+|abi3)\.so")

# A binary without any init function is a library for torch.ops, which Python cannot import.
_IMPORT = """import ctypes, importlib.util, sys
sys.path = [sys.argv[1], *filter(None, sys.path)]
import torch
name, path = sys.argv[2:]
if name:
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
else:
    ctypes.CDLL(path)
"""


def _is_remark(finding: Finding) -> bool:
    if finding.code == Code.CPU_ONLY_BUILD:
        return not finding.is_error
    return finding.severity == Severity.NOTE


def judge_wheel(
    wheel: Path, setup: Setup, has_cuda_sources: bool
) -> tuple[Diagnosis, list[Finding]]:
    machine = planned_machine(setup.plan, setup.facts)
    report = judge(
        observe([str(wheel)], target=replace(machine, problem=None) if machine.gpus else None)
    )
    # The doctor warns of a wheel without device code. Here the sources tell whether that is wrong.
    findings = [
        finding
        for finding in report.findings
        if finding.code == Code.UNREADABLE or not _is_remark(finding)
    ]
    if has_cuda_sources and not any(item.cubins or item.ptx for item in report.extensions):
        if setup.plan.targets:
            message = "the project has .cu files, but its build left them all out."
            fix = (
                "Its setup.py probably looks for a GPU, or waits for a setting of its own. Set "
                "that, or build where there is a GPU."
            )
            findings.append(Finding.error(Code.CPU_ONLY_BUILD, wheel.name, message, fix))
        elif setup.facts.machine.gpus:
            findings += (replace(notice, severity=Severity.ERROR) for notice in setup.plan.notices)
    shown = (replace(f, subject=f.subject.replace(f"{wheel.parent}/", "")) for f in findings)
    return report, list(shown)


def import_modules(
    wheel: Path, report: Diagnosis, folder: Path, log: io.BufferedIOBase
) -> list[Finding]:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    judged = {Path(item.path).relative_to(wheel) for item in report.extensions}
    modules = (path for path in folder.rglob("*.so") if _MODULE.fullmatch(path.name))
    for inside in sorted(judged | {path.relative_to(folder) for path in modules}):
        module = inside.name.partition(".")[0]
        with elf.opened(folder / inside) as binary:
            is_module = any(name.startswith(b"PyInit_") for name in binary.symbols(defined=True))
            needs_driver = any(name.startswith("libcuda.so") for name in binary.linkage().needed)
        if needs_driver and not report.seen.machine.driver_library:
            log.write(
                f"{inside} was not imported: it needs a driver, and there is none.\n".encode()
            )
            continue
        name = ".".join([*inside.parts[:-1], module]) if is_module else ""
        command = [sys.executable, "-c", _IMPORT, str(folder), name, str(folder / inside)]
        outcome = process.run(command, 600, os.environ)
        log.write(outcome.output.encode())
        if not outcome.ok:
            explained = explain(io.BytesIO(outcome.output.encode()))
            errors = [finding for finding, _ in explained.findings if finding.is_error]
            # The binary is there, so the advice to build a missing one would lead in a circle.
            known = [finding for finding in errors if finding.code != Code.EXTENSION_MISSING]
            message = f"importing it {outcome.ending}: {outcome.first_error}"
            unknown = Finding.error(
                Code.SYSTEM_LIBRARY, str(inside), message, "The log has the rest."
            )
            return [replace(finding, subject=str(inside)) for finding in known] or [unknown]
    return []
