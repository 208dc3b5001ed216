"""What a wheel must pass before it is installed."""

import io
import os
import re
import sys
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from gridkit.base import process
from gridkit.base.findings import Code, Cure, Finding, Severity
from gridkit.diagnose.doctor.observe import observe
from gridkit.diagnose.doctor.report import Diagnosis, judge
from gridkit.diagnose.explain.engine import explain
from gridkit.extensions.install.log import Log
from gridkit.extensions.plan import Setup
from gridkit.system.binary import elf
from gridkit.system.binary.coverage import Runs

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


def _by_its_choice(finding: Finding, report: Diagnosis) -> Finding:
    """An extension for other GPUs is no fault, as long as the wheel has something for these."""
    verdicts = {runs for item in report.extensions for runs in item.runs.values()}
    message = f"{finding.message} The project builds it for those alone."
    finding = replace(finding, message=message, cure=Cure.NONE)
    if verdicts.isdisjoint({Runs.NATIVE, Runs.PTX}):
        fix = "If its code suits your GPU, add that to the architectures in its setup.py."
        return replace(finding, fix=fix)
    fix = "Call it only on a GPU that it is for."
    return replace(finding, severity=Severity.WARNING, fix=fix)


def examine(paths: Iterable[Path], setup: Setup) -> Diagnosis:
    """What the doctor says of these files, on the GPUs that are planned for."""
    target = replace(setup.machine, problem=None) if setup.machine.gpus else None
    return judge(observe(list(map(str, paths)), target=target))


def judge_wheel(
    wheel: Path, setup: Setup, for_other_gpus: Collection[str]
) -> tuple[Diagnosis, list[Finding]]:
    report = examine([wheel], setup)
    # The doctor warns of a wheel without device code. Only the sources tell if that is wrong.
    findings = [
        finding
        for finding in report.findings
        if finding.code == Code.UNREADABLE or not _is_remark(finding)
    ]
    files = tuple(f"/{name.replace('.', '/')}." for name in for_other_gpus)
    for index, finding in enumerate(findings):
        lacks_a_gpu = finding.is_error and finding.code == Code.ARCH_MISSING
        if lacks_a_gpu and any(file in finding.subject for file in files):
            findings[index] = _by_its_choice(finding, report)
    shown = (replace(f, subject=f.subject.replace(f"{wheel.parent}/", "")) for f in findings)
    return report, list(shown)


def import_modules(wheel: Path, report: Diagnosis, folder: Path, log: Log) -> list[Finding]:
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
            log.write(f"{inside} was not imported: it needs a driver, and there is none.\n")
            continue
        name = ".".join([*inside.parts[:-1], module]) if is_module else ""
        command = [sys.executable, "-c", _IMPORT, str(folder), name, str(folder / inside)]
        outcome = process.run(command, 600, os.environ)
        log.write(outcome.output)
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
