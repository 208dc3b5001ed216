"""Build a wheel, judge it, import it, and only then install it."""

import io
import os
import re
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from gridkit.diagnose.doctor.report import Extension
from gridkit.diagnose.explain.engine import explain
from gridkit.errors import Code, Finding, Severity
from gridkit.extensions import checks, sources
from gridkit.extensions.order import Order
from gridkit.extensions.pip import Pip, Progress
from gridkit.extensions.settings import Setup
from gridkit.toolchain import cache

_ERROR_LINE = re.compile(r"\w+Error: |^ERROR: |^error: |^no such option")
_TAIL_BYTES = 2**16


class Shown(NamedTuple):
    finding: Finding
    line: str = ""  # The line of the log that shows it.


@dataclass
class Attempt:
    log: Path
    installed: bool = False
    wheel: str | None = None
    extensions: list[Extension] = field(default_factory=list)
    findings: list[Shown] = field(default_factory=list)


def _first_error_near_the_end(log: io.BufferedRandom) -> str:
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - _TAIL_BYTES))
    lines = log.read().decode(errors="replace").splitlines()
    return next((line.strip() for line in lines if _ERROR_LINE.search(line)), "")


def _why_pip_failed(log: io.BufferedRandom, setup: Setup) -> list[Shown]:
    log.seek(0)
    found = [Shown(finding, hit.line) for finding, hit in explain(log).findings]
    # torch's builder blames a missing CUDA_HOME for what is a CPU build of torch.
    if not setup.plan.targets and any("CUDA_HOME" in shown.line for shown in found):
        return [Shown(replace(notice, severity=Severity.ERROR)) for notice in setup.plan.notices]
    if found:
        return found
    message = "it failed for no known cause."
    unknown = Finding.error(Code.BUILD_PROCESS, "pip", message, "Read the log.")
    return [Shown(unknown, _first_error_near_the_end(log))]


def _new_log(setup: Setup) -> Path:
    """It starts with the settings, and with the versions in the words that `explain` reads."""
    lines = [f"{name}={value}" for name, value in setup.variables.items()]
    if torch := setup.python.torch:
        lines += [f"PyTorch version: {torch.version}", f"CUDA used to build PyTorch: {torch.cuda}"]
    logs = cache.folder() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    handle, path = tempfile.mkstemp(".log", time.strftime("install-%Y%m%d-%H%M%S-"), logs)
    with open(handle, "w") as file:
        print(*lines, sep="\n", file=file)
    return Path(path)


def install(order: Order, setup: Setup, progress: Progress) -> Attempt:
    target, arguments = order.target, order.pip_arguments
    project = sources.local_project(target)
    attempt = Attempt(_new_log(setup))
    with open(attempt.log, "a+b") as log, tempfile.TemporaryDirectory(prefix="gridkit-") as name:
        scratch = Path(name)
        pip = Pip(scratch, log, progress)
        copy = sources.private_copy(project, scratch / "sources") if project else None
        wheel = pip.build(str(copy or target), arguments, setup.variables)
        if wheel is None:
            attempt.findings = _why_pip_failed(log, setup)
            return attempt
        attempt.wheel = wheel.name

        progress("judging the wheel", 0, 1)
        has_cuda_sources = copy is not None and sources.has_cuda_sources(copy)
        report, findings = checks.judge_wheel(wheel, setup, has_cuda_sources)
        for extension in report.extensions:
            inside = os.path.relpath(extension.path, wheel)
            attempt.extensions.append(replace(extension, path=inside))
        if not any(finding.is_error for finding in findings):
            progress("importing its modules", 0, 1)
            findings += checks.import_modules(wheel, report, scratch / "unpacked", log)
        attempt.findings = [Shown(finding) for finding in findings]
        if any(finding.is_error for finding in findings):
            return attempt

        attempt.installed = pip.install(wheel, arguments, setup.python.torch)
        if not attempt.installed:
            attempt.findings += _why_pip_failed(log, setup)
    return attempt
