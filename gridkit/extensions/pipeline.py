"""Build a wheel, judge it, import it, and only then install it."""

import io
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from gridkit.diagnose.doctor.report import Extension
from gridkit.diagnose.explain.engine import explain
from gridkit.errors import Code, Finding, Severity
from gridkit.extensions import (
    checks,
    origin,
    packages,
    requirements,
    setup_repairs,
    sources,
    workspace,
)
from gridkit.extensions.building import Builder, Built
from gridkit.extensions.order import Order
from gridkit.extensions.pip import Pip, Progress
from gridkit.extensions.repair import Repair
from gridkit.extensions.repairs import SourceRepairs
from gridkit.extensions.settings import Setup
from gridkit.toolchain import cache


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
    repairs: list[Repair] = field(default_factory=list)
    patch: Path | None = None
    kept: Path | None = None  # The wheel in the order's wheel_dir.

    @property
    def has_failed(self) -> bool:
        return any(shown.finding.is_error for shown in self.findings)


def _heading(setup: Setup) -> str:
    """The settings, and the versions in the words that `explain` reads."""
    lines = [f"{name}={value}" for name, value in setup.variables.items()]
    if torch := setup.python.torch:
        lines += [f"PyTorch version: {torch.version}", f"CUDA used to build PyTorch: {torch.cuda}"]
    return "".join(f"{line}\n" for line in lines)


def _why_pip_failed(output: str, setup: Setup) -> list[Shown]:
    """From the last run alone: the errors of earlier ones have been repaired."""
    explained = explain(io.BytesIO((_heading(setup) + output).encode()))
    # Their subjects are line numbers of this excerpt, which nobody sees.
    found = [Shown(replace(f, subject="the build"), hit.line) for f, hit in explained.findings]
    # torch's builder blames a missing CUDA_HOME for what is a CPU build of torch.
    if not setup.plan.targets and any("CUDA_HOME" in shown.line for shown in found):
        return [Shown(replace(notice, severity=Severity.ERROR)) for notice in setup.plan.notices]
    if any(shown.finding.is_error for shown in found):
        return found
    if "ResolutionImpossible" in output:
        message = "it pins versions that do not go with your torch, which gridkit never changes."
        fix = "To install it without its dependencies, add: -- --no-deps"
        return [Shown(Finding.error(Code.BUILD_PROCESS, "pip", message, fix))]
    if unknown_option := re.search(r"^no such option: (.*)", output, re.MULTILINE):
        message = f"it has no option {unknown_option[1]}."
        return [Shown(Finding.error(Code.SETTING, "pip", message, "Correct what follows the --."))]
    message = "it failed for no known cause."
    unknown = Finding.error(Code.BUILD_PROCESS, "pip", message, "Read the log.")
    return [*found, Shown(unknown, explained.unexplained.line if explained.unexplained else "")]


def _new_log(setup: Setup) -> Path:
    logs = cache.folder() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    handle, path = tempfile.mkstemp(".log", time.strftime("install-%Y%m%d-%H%M%S-"), logs)
    with open(handle, "w") as file:
        file.write(_heading(setup))
    return Path(path)


def _check(attempt: Attempt, built: Built, order: Order, setup: Setup, pip: Pip) -> None:
    wheel, unpacked = built.wheel, pip.scratch / "unpacked"
    assert wheel
    pip.progress("judging the wheel", 0, 1)
    has_cuda_sources = built.copy is not None and sources.has_cuda_sources(built.copy)
    report, findings = checks.judge_wheel(wheel, setup, has_cuda_sources)
    for extension in report.extensions:
        inside = os.path.relpath(extension.path, wheel)
        attempt.extensions.append(replace(extension, path=inside))
    attempt.findings += map(Shown, findings)
    if not attempt.has_failed:
        pip.progress("importing its modules", 0, 1)
        attempt.findings += map(Shown, checks.import_modules(wheel, report, unpacked, pip.log))
    if not attempt.has_failed and order.check_packages:
        attempt.findings += map(Shown, packages.check(wheel, unpacked, pip))


def _carry_out(attempt: Attempt, built: Built, order: Order, setup: Setup, pip: Pip) -> None:
    attempt.repairs = built.repairs
    if built.patch:
        attempt.patch = attempt.log.with_suffix(".patch")
        attempt.patch.write_bytes(built.patch)
    if built.wheel is None:
        known = list(map(Shown, built.obstacles))
        attempt.findings = known or _why_pip_failed(built.failure or pip.last_output, setup)
        return
    attempt.wheel = built.wheel.name
    _check(attempt, built, order, setup, pip)
    if attempt.has_failed:
        return
    origin.stamp(built.wheel, order, setup)
    if order.wheel_dir:
        order.wheel_dir.mkdir(parents=True, exist_ok=True)
        attempt.kept = Path(shutil.copy(built.wheel, order.wheel_dir))
    attempt.installed = pip.install(built.wheel)
    if not attempt.installed:
        attempt.findings += _why_pip_failed(pip.last_output, setup)


def install(order: Order, setup: Setup, progress: Progress) -> Attempt:
    attempt = Attempt(_new_log(setup))
    with (
        open(attempt.log, "a+b") as log,
        tempfile.TemporaryDirectory(prefix="gridkit-") as scratch,
        workspace.opened(order, setup) as place,
    ):
        pip = Pip(setup.python, order.pip_arguments, Path(scratch), log, progress)
        _carry_out(attempt, Builder(order, setup, place, pip).build(), order, setup, pip)
        if attempt.installed:
            place.discard()
    return attempt


def foresee(order: Order, setup: Setup) -> list[Repair]:
    """The repairs that can be known without running anything. That takes a local folder."""
    project = sources.local_project(order.target)
    if project is None or not order.repair:
        return []
    missing = requirements.declared(project)
    with tempfile.TemporaryDirectory(prefix="gridkit-") as name:
        copy, overlay = sources.private_copy(project, Path(name, "sources")), Path(name, "overlay")
        overlay.mkdir()
        of_sources = SourceRepairs(copy, overlay, setup).before_compiling()
    fetched = [requirements.repair(missing)] if missing else []
    return [*fetched, *setup_repairs.foresee(project, setup), *of_sources]
