"""One install: an `Order` goes in, `_steps` carries it out, and an `Outcome` comes back."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base import cache
from gridkit.base.findings import Code, Cure, Finding, FindingError, Severity
from gridkit.diagnose.doctor.report import Extension
from gridkit.extensions.install import (
    checks,
    completeness,
    failures,
    packages,
    replacing,
    source_note,
    wheels,
    workspace,
)
from gridkit.extensions.install.building import Builder
from gridkit.extensions.install.log import Log
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import Pip, Progress
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.install.workspace import Workspace
from gridkit.extensions.plan import Setup
from gridkit.system.python.origin import Origin


@dataclass
class Outcome:
    log: Path | None = None
    installed: bool = False
    wheel: str | None = None
    extensions: list[Extension] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    patch: Path | None = None
    kept: Path | None = None  # The wheel in the order's wheel_dir.

    def add_or_stop(self, findings: list[Finding]) -> None:
        """An error among them ends the install, which then reports them all."""
        if any(finding.is_error for finding in findings):
            raise FindingError(*findings)
        self.findings += findings


def install(order: Order, setup: Setup, progress: Progress) -> Outcome:
    log = Log(setup)
    outcome = Outcome(log.path)
    waiting = "waiting for another install of this project"
    try:
        with (
            tempfile.TemporaryDirectory(prefix="gridkit-") as scratch,
            workspace.opened(order, setup, lambda: progress(waiting, 0, 1)) as place,
        ):
            pip = Pip(setup.python, order.pip_arguments, Path(scratch), log, progress)
            _steps(order, setup, place, pip, outcome)
    except FindingError as error:
        outcome.findings += error.findings
    except OSError as error:
        outcome.findings.append(cache.finding_for(error))
    outcome.findings = [_with_cure(finding, order) for finding in outcome.findings]
    return outcome


def _steps(order: Order, setup: Setup, place: Workspace, pip: Pip, outcome: Outcome) -> None:
    # 1. Get the sources. The target may turn out to be a wheel already.
    builder = Builder(order, setup, place, pip)
    built = builder.get_sources()

    # 2. Repair a private copy, and build a wheel from it.
    if built.project:
        builder.build(built, built.project)
    outcome.repairs = built.repairs
    if built.patch:
        outcome.patch = pip.log.path.with_suffix(".patch")
        outcome.patch.write_bytes(built.patch)
    if built.failure:
        causes = built.obstacles or failures.causes(built.failure, setup)
        outcome.add_or_stop(_as_partial(causes, order) if built.wheel else causes)
    if (wheel := built.wheel) is None:
        return
    outcome.wheel, origin = wheel.name, source_note.describe(built, order, setup)

    # 3. Judge the wheel, import it apart from the environment, and see what it would replace.
    pip.progress("judging the wheel", 0, 1)
    report, findings = checks.judge_wheel(wheel, setup, built.for_other_gpus)
    for extension in report.extensions:
        outcome.extensions.append(replace(extension, path=os.path.relpath(extension.path, wheel)))
    left_out = [] if built.failure else completeness.left_out(built, report, setup)
    outcome.add_or_stop(findings + _as_partial(left_out, order))
    pip.progress("importing its modules", 0, 1)
    unpacked = pip.scratch / "unpacked"
    outcome.add_or_stop(checks.import_modules(wheel, report, unpacked, pip.log))
    if order.check_packages:
        outcome.add_or_stop(packages.Check(built, unpacked, pip).run())
    outcome.add_or_stop(replacing.judge(built, report, origin, setup))

    # 4. Put the record in it, keep it, and install it.
    record = None if source_note.is_ready_made(order.target) else origin
    if order.wheel_dir:
        outcome.kept = _keep(wheel, record, order.wheel_dir)
    if not pip.install(wheels.put(wheel, record, pip.scratch / "stamped")):
        raise FindingError(*failures.causes(pip.last_output, setup))
    outcome.installed = True
    place.discard()


def _keep(wheel: Path, record: Origin | None, folder: Path) -> Path:
    try:
        return wheels.put(wheel, record and source_note.for_sharing(record), folder)
    except OSError as error:
        message = f"the wheel cannot be kept in {folder}: {error.strerror}."
        fix = "Free some space there, or give another folder."
        raise FindingError(Finding.error(Code.BUILD_PROCESS, "--wheel-dir", message, fix)) from None


def _as_partial(findings: list[Finding], order: Order) -> list[Finding]:
    """What a build has left out is an error only until the user allows it."""
    if order.allow_partial:
        return [replace(f, severity=Severity.WARNING) if f.is_error else f for f in findings]
    return [replace(f, cure=f.cure | Cure.ALLOW_PARTIAL) if f.is_error else f for f in findings]


def _with_cure(finding: Finding, order: Order) -> Finding:
    cure = finding.cure
    # The usual cure for a bad binary is a new build, and this one has just been made.
    if Cure.REBUILD in cure and not order.target.endswith(".whl"):
        cure = Cure.MEND_PROJECT
    if finding.is_error and not order.repair:
        cure |= Cure.ALLOW_REPAIRS
    return replace(finding, cure=cure)
