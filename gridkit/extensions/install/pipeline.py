"""One project's install: `Job.build` makes a wheel, and `Job.finish` checks and installs it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from gridkit.base import cache
from gridkit.base.findings import Code, Cure, Finding, FindingError, Severity
from gridkit.diagnose.doctor.report import Diagnosis, Extension
from gridkit.extensions.install import (
    checks,
    completeness,
    editable,
    failures,
    fingerprint,
    packages,
    replacing,
    source_note,
    wheels,
    workspace,
)
from gridkit.extensions.install.building import Builder, Built
from gridkit.extensions.install.log import Log
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import Pip, Progress
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.plan import Setup
from gridkit.system.python import projects
from gridkit.system.python.origin import Origin


@dataclass
class Outcome:
    order: Order = field(default_factory=lambda: Order(""))
    log: Path | None = None
    installed: bool = False
    wheel: str | None = None
    is_from_cache: bool = False
    extensions: list[Extension] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    patch: Path | None = None
    kept: Path | None = None  # The wheel in the order's wheel_dir.

    @property
    def has_failed(self) -> bool:
        return any(finding.is_error for finding in self.findings)

    def add_or_stop(self, findings: list[Finding]) -> None:
        """An error among them ends the install, which then reports them all."""
        if any(finding.is_error for finding in findings):
            raise FindingError(*findings)
        self.findings += findings


class Needs(Protocol):
    """What installs a wheel's dependencies. Both raise FindingError."""

    def build_extensions_among(self, lines: list[str], job: "Job") -> list[str]: ...
    def install_plain(self, lines: list[str], job: "Job") -> None: ...


class Job:
    def __init__(
        self, order: Order, setup: Setup, progress: Progress, stack: contextlib.ExitStack
    ) -> None:
        """Its folders last as long as `stack`."""
        self.order, self.setup, self.built = order, setup, Built()
        self.is_left_to_pip = False  # It has turned out to be no extension.
        log = Log(setup)
        self.outcome = Outcome(order, log.path)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gridkit-")))
        self.pip = Pip(setup.python, order.pip_arguments, scratch, log, progress)
        waiting = "waiting for another install of this project"
        with self.reporting():
            opened = workspace.opened(order, setup, lambda: progress(waiting, 0, 1))
            self._place = stack.enter_context(opened)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """What stops the block becomes a finding."""
        try:
            yield
        except FindingError as error:
            self.outcome.findings += (_with_cure(each, self.order) for each in error.findings)
        except OSError as error:
            self.outcome.findings.append(cache.finding_for(error))

    def build(self, jobs: int, use_cache: bool = True) -> None:
        """It changes nothing in the environment, so several may run at once."""
        outcome, order = self.outcome, self.order
        with self.reporting():
            # 1. Get the sources. The target may turn out to be a wheel already.
            self._place.reset()
            self._builder = Builder(order, replace(self.setup, jobs=jobs), self._place, self.pip)
            self.built = built = self._builder.get_sources()
            is_extension = built.project and projects.is_extension(built.project)
            is_had = not built.failure or "not appear to be a Python project" in built.failure
            if order.only_if_extension and is_had and not is_extension:
                self.is_left_to_pip = True
                return

            # 2. Repair a private copy and build a wheel from it, unless the cache has that wheel.
            if built.project:
                self._builder.build(built, built.project, use_cache and order.use_cache)
            outcome.repairs, outcome.is_from_cache = built.repairs, built.is_from_cache
            if built.patch:
                outcome.patch = self.pip.log.path.with_suffix(".patch")
                outcome.patch.write_bytes(built.patch)
            if built.failure:
                causes = built.obstacles or failures.causes(built.failure, self.setup)
                outcome.add_or_stop(_as_partial(causes, order) if built.wheel else causes)
            outcome.wheel = built.wheel.name if built.wheel else None

    def build_anew(self) -> None:
        self.outcome = Outcome(self.order, self.outcome.log)
        self.build(self.setup.jobs, use_cache=False)

    def finish(self, needs: Needs) -> None:
        if self.built.is_from_cache:
            with self.reporting():
                checked = self._check_binaries()
            if self.outcome.has_failed:  # What passed elsewhere may not fit here.
                self.build_anew()
        with self.reporting():
            if self.built.wheel and not self.outcome.has_failed:
                report, unpacked = checked if self.built.is_from_cache else self._check_binaries()
                self._install(self.built.wheel, report, unpacked, needs)

    def _check_binaries(self) -> tuple[Diagnosis, Path]:
        """3. Judge the wheel, and import its binaries apart from the environment."""
        built, outcome, pip, wheel = self.built, self.outcome, self.pip, self.built.wheel
        assert wheel
        pip.progress("judging the wheel", 0, 1)
        report, findings = checks.judge_wheel(wheel, self.setup, built.for_other_gpus)
        for extension in report.extensions:
            outcome.extensions.append(
                replace(extension, path=os.path.relpath(extension.path, wheel))
            )
        left_out = [] if built.failure else completeness.left_out(built, report, self.setup)
        outcome.add_or_stop(findings + _as_partial(left_out, self.order))
        pip.progress("importing its modules", 0, 1)
        unpacked = Path(tempfile.mkdtemp(prefix="unpacked-", dir=pip.scratch))
        outcome.add_or_stop(checks.import_modules(wheel, report, unpacked, pip.log))
        outcome.findings += self._builder.keep(built, unpacked)
        return report, unpacked

    def _install(self, wheel: Path, report: Diagnosis, unpacked: Path, needs: Needs) -> None:
        built, order, outcome, pip = self.built, self.order, self.outcome, self.pip

        # 4. See what it would replace, build the extensions that it needs, and import its Python.
        origin = source_note.describe(built, order, self.setup)
        replaced = replacing.judge(built, report, origin, self.setup)
        required = [] if "--no-deps" in pip.arguments else wheels.required(wheel, order.extras)
        if not any(finding.is_error for finding in replaced):
            required = needs.build_extensions_among(required, self)
        if order.check_packages:
            outcome.add_or_stop(packages.Check(built, unpacked, pip, required).run())
        outcome.add_or_stop(replaced)

        # 5. Put the record in it, keep it, and install it.
        record = None if source_note.is_ready_made(order.target) else origin
        if order.wheel_dir:
            outcome.kept = _keep(wheel, record, order.wheel_dir)
        if order.editable and built.project:
            old = replacing.record_before(wheel, self.setup)
            plan = editable.plan(wheel, unpacked, built.project, pip.scratch / "editable", old)
            with editable.placed(plan):
                digest = fingerprint.of(built.project, added=plan.files)
                record = replace(
                    origin,
                    editable=True,
                    binaries=plan.binaries,
                    generated=plan.generated,
                    fingerprint=digest,
                )
                self._give_to_pip(plan.wheel, record, required, needs)
            editable.mark(plan, self.setup.python.sites)
        else:
            self._give_to_pip(wheel, record, required, needs)
            if built.project and os.path.isdir(origin.source):
                outcome.findings += editable.hidden_by_the_checkout(unpacked, built.project)
        outcome.installed = True
        self._place.discard()

    def _give_to_pip(
        self, wheel: Path, record: Origin | None, required: list[str], needs: Needs
    ) -> None:
        stamped = wheels.put(wheel, record, self.pip.scratch / "stamped")
        needs.install_plain(required, self)
        if not self.pip.install(stamped):
            raise FindingError(*failures.causes(self.pip.last_output, self.setup))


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
