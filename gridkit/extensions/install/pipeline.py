"""Build a wheel, judge it, import it, and only then install it."""

import io
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from gridkit.base import cache
from gridkit.base.findings import Code, Finding, FindingError, Severity
from gridkit.diagnose.doctor.report import Extension
from gridkit.diagnose.explain.engine import explain
from gridkit.extensions.install import (
    checks,
    completeness,
    packages,
    replacing,
    requirements,
    setup_repairs,
    source_note,
    sources,
    wheels,
    workspace,
)
from gridkit.extensions.install.building import Builder, Built
from gridkit.extensions.install.log import Log
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import Pip, Progress
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.plan import Setup
from gridkit.extensions.repairs import SourceRepairs
from gridkit.system.python.origin import Origin

# What pip itself prints, with its cause and the fix.
_DOWNLOAD_FAULTS = (
    (
        r"User for \S+: ERROR|ERROR: HTTP error 40[13] "
        r"|could not read Username|Authentication failed",
        "the server wants a login, or has refused this one.",
        "Put the right one in ~/.netrc, or in the URL.",
    ),
    (r"ERROR: HTTP error 404 ", "the server has no such file.", "Correct the URL."),
    (
        r"^(?:tarfile\.ReadError|zipfile\.BadZipFile|gzip\.BadGzipFile|EOFError: Compressed)",
        "the archive is damaged, or is none.",
        "Download or make it again.",
    ),
)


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


def _full_disk(setup: Setup) -> Finding:
    places = dict.fromkeys([setup.work, Path(tempfile.gettempdir()), Path(sys.prefix)])
    room = ", ".join(f"{shutil.disk_usage(place).free / 1e6:.0f} MB in {place}" for place in places)
    fix = "Free some space, or point XDG_CACHE_HOME and TMPDIR at a larger disk."
    return Finding.error(Code.BUILD_PROCESS, "the disk", f"it is full. Free now: {room}.", fix)


def _why_pip_failed(output: str, setup: Setup) -> list[Shown]:
    """From the last run alone: the errors of earlier ones have been repaired."""
    if full := re.search(r".*(No space left on device|Disk quota exceeded).*", output):
        return [Shown(_full_disk(setup), full[0].strip()[:300])]
    for sign, message, fix in _DOWNLOAD_FAULTS:
        if shown := re.search(rf"^.*(?:{sign}).*$", output, re.MULTILINE):
            return [
                Shown(
                    Finding.error(Code.BUILD_PROCESS, "pip", message, fix), shown[0].strip()[:300]
                )
            ]
    explained = explain(io.BytesIO((_heading(setup) + output).encode()))
    # Their subjects are line numbers of this excerpt, which nobody sees.
    found = [Shown(replace(f, subject="the build"), hit.line) for f, hit in explained.findings]
    # torch's builder blames a missing CUDA_HOME for what is a CPU build of torch.
    if not setup.targets and any("CUDA_HOME" in shown.line for shown in found):
        return [Shown(replace(notice, severity=Severity.ERROR)) for notice in setup.notices]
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


def _unless_allowed(findings: list[Shown], order: Order) -> list[Shown]:
    """For what a build has left out."""

    def eased(finding: Finding) -> Finding:
        if not finding.is_error:
            return finding
        if order.allow_partial:
            return replace(finding, severity=Severity.WARNING)
        return replace(finding, fix=f"{finding.fix} To install the rest, add --allow-partial.")

    return [Shown(eased(finding), line) for finding, line in findings]


def _check(
    attempt: Attempt, built: Built, record: Origin, order: Order, setup: Setup, pip: Pip
) -> None:
    wheel, unpacked = built.wheel, pip.scratch / "unpacked"
    assert wheel
    pip.progress("judging the wheel", 0, 1)
    report, findings = checks.judge_wheel(wheel, setup, built.for_other_gpus)
    for extension in report.extensions:
        inside = os.path.relpath(extension.path, wheel)
        attempt.extensions.append(replace(extension, path=inside))
    attempt.findings += map(Shown, findings)
    if not built.failure:
        left_out = list(map(Shown, completeness.left_out(built, report, setup)))
        attempt.findings += _unless_allowed(left_out, order)
    if not attempt.has_failed:
        pip.progress("importing its modules", 0, 1)
        attempt.findings += map(Shown, checks.import_modules(wheel, report, unpacked, pip.log))
    if not attempt.has_failed and order.check_packages:
        attempt.findings += map(Shown, packages.check(built, unpacked, pip))
    if not attempt.has_failed:
        attempt.findings += map(Shown, replacing.judge(built, report, record, setup))


def _keep(wheel: Path, record: Origin | None, folder: Path) -> Path:
    try:
        return wheels.put(wheel, record and source_note.for_sharing(record), folder)
    except OSError as error:
        message = f"the wheel cannot be kept in {folder}: {error.strerror}."
        fix = "Free some space there, or give another folder."
        raise FindingError(Finding.error(Code.BUILD_PROCESS, "--wheel-dir", message, fix)) from None


def _carry_out(attempt: Attempt, built: Built, order: Order, setup: Setup, pip: Pip) -> None:
    attempt.repairs = built.repairs
    if built.patch:
        attempt.patch = attempt.log.with_suffix(".patch")
        attempt.patch.write_bytes(built.patch)
    if built.failure:
        causes = list(map(Shown, built.obstacles)) or _why_pip_failed(built.failure, setup)
        attempt.findings = _unless_allowed(causes, order) if built.wheel else causes
    if built.wheel is None or attempt.has_failed:
        return
    attempt.wheel = built.wheel.name
    described = source_note.describe(built, order, setup)
    _check(attempt, built, described, order, setup, pip)
    if attempt.has_failed:
        return
    record = None if source_note.is_ready_made(order.target) else described
    if order.wheel_dir:
        attempt.kept = _keep(built.wheel, record, order.wheel_dir)
    attempt.installed = pip.install(wheels.put(built.wheel, record, pip.scratch / "stamped"))
    if not attempt.installed:
        attempt.findings += _why_pip_failed(pip.last_output, setup)


def install(order: Order, setup: Setup, progress: Progress) -> Attempt:
    log = Log(setup.work / "logs")
    log.write(_heading(setup))
    attempt = Attempt(log.path)
    waiting = "waiting for another install of this project"
    try:
        with (
            tempfile.TemporaryDirectory(prefix="gridkit-") as scratch,
            workspace.opened(order, setup, lambda: progress(waiting, 0, 1)) as place,
        ):
            pip = Pip(setup.python, order.pip_arguments, Path(scratch), log, progress)
            _carry_out(attempt, Builder(order, setup, place, pip).build(), order, setup, pip)
            if attempt.installed:
                place.discard()
    except FindingError as error:
        attempt.findings += map(Shown, error.findings)
    except OSError as error:
        attempt.findings.append(Shown(cache.finding_for(error)))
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
