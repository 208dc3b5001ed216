"""One check: run the program, try each kept call in a fork, and collect what that shows."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gridkit.base import process
from gridkit.base.findings import Code, Finding
from gridkit.check import launches, program
from gridkit.check.call import Call
from gridkit.check.case import Case
from gridkit.check.causes import Cause
from gridkit.check.folder import Folder
from gridkit.check.replay import findings, trials
from gridkit.check.replay.findings import Found, Group, Tried
from gridkit.diagnose.doctor.faults import listed
from gridkit.testing import _isolation
from gridkit.testing._report import Status
from gridkit.testing._subject import Trial
from gridkit.testing._verdicts import Failure, Verdict

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Options:
    skipped: Collection[Cause]
    timeout: float
    cases: Path | None  # Where those of the findings go.


@dataclass
class Report:
    status: int | None = None  # The program's, if it ended by itself.
    was_stopped: bool = False
    tried: list[Tried] = field(default_factory=list)
    found: list[Found] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(each.finding.is_error for each in self.found)

    @property
    def functions(self) -> list[dict[str, Any]]:
        """Those of which a call could be repeated."""
        rows: dict[str, dict[str, Any]] = {}
        for tried in filter(_was_repeated, self.tried):
            name, binaries = tried.call.name, tried.call.binaries
            row = rows.setdefault(
                name, {"name": name, "binaries": binaries, "calls": 0, "trials": 0}
            )
            row["calls"] += 1
            row["trials"] += sum(verdict.status != Status.SKIPPED for verdict in tried.verdicts)
        return list(rows.values())

    def to_json(self) -> dict[str, Any]:
        found = [
            asdict(each.finding)
            | {"group": each.group, "cause": each.cause, "location": each.location}
            | {"case": each.case and str(each.case)}
            for each in self.found
        ]
        summary = {"ok": self.ok, "program_status": self.status, "functions": self.functions}
        return summary | {"findings": found}


def _was_repeated(tried: Tried) -> bool:
    first = tried.verdicts[0]
    went_alike = first.status == Status.PASSED or not tried.call.has_returned
    return bool(first.about) and (went_alike or first.failure in (Failure.LAUNCH, Failure.CUDA))


def _try(call: Call, file: Path, options: Options, surroundings: dict[str, Any] | None) -> Tried:
    deadline = time.monotonic() + trials.SECONDS_FOR_A_CALL

    def plan(done: list[Verdict]) -> Iterator[Trial]:
        if surroundings:  # Such as CUDA_VISIBLE_DEVICES, if the program sets it.
            sys.argv[:] = surroundings["argv"]
            os.environ.update(surroundings["environment"])
            del os.environ[program.VARIABLE]
        return trials.plan(Case(call, Case.load(file).parcel), options.skipped, deadline, done)

    done = _isolation.in_forks(plan, options.timeout, echo=len)
    return Tried(
        call, file, [v for v in done if not v.about or v.about.cause not in options.skipped]
    )


def _outermost_first(folder: Folder) -> list[tuple[Path, Call]]:
    """A Function's binaries are those of the calls inside it. Without any, it is of no concern."""
    kept = folder.kept()
    for _, call in kept:
        inner = (file for _, other in kept if other.inside == call.name for file in other.binaries)
        call.binaries = sorted({*call.binaries, *inner})
    return sorted(
        (each for each in kept if each[1].binaries), key=lambda each: bool(each[1].inside)
    )


def _try_all(folder: Folder, options: Options, progress: Progress, report: Report) -> None:
    kept, covered = _outermost_first(folder), set()
    outer = max(1, sum(not call.inside for _, call in kept))
    left_out: dict[str, Call] = {}
    for number, (file, call) in enumerate(kept):
        if call.inside in covered:
            covered.add(call.name)  # And so are the calls inside this one.
        elif call.not_kept:
            left_out.setdefault(call.name, call)
        else:
            progress(f"checking {call.name}", min(number, outer - 1), outer)
            report.tried.append(_try(call, file, options, folder.surroundings(file)))
            if _was_repeated(report.tried[-1]):
                covered.add(call.name)
    for call in left_out.values():
        report.found.append(findings.unchecked(call, f"a call was not kept: {call.not_kept}"))


def _judge(report: Report) -> None:
    explained: set[str] = set()
    for found, names in launches.of_binaries(report.tried):
        report.found.append(found)
        explained |= names
    for name in dict.fromkeys(t.call.name for t in report.tried if t.call.name not in explained):
        calls = [tried for tried in report.tried if tried.call.name == name]
        report.found += map(launches.with_known_cure, findings.of_function(calls))


def _of_the_run(folder: Folder, report: Report) -> Iterator[Found]:
    if classes := folder.classes():
        message = "are compiled classes, whose methods are not watched."
        finding = Finding.warning(Code.UNCHECKED, listed(classes), message, "Use check_op on them.")
        yield Found(Group.UNCHECKED, Cause.CALL, finding)
    if not report.status:
        return
    fatal = [
        f.finding for f in report.found if (f.group, f.cause) == (Group.AS_IT_RUNS, Cause.CALL)
    ]
    if not any(finding.code in (Code.CRASHED, Code.LAUNCH_FAILED) for finding in fatal):
        name, location = next(iter(folder.unfinished()), ("", ""))
        message = process.Outcome(report.status, "", 0).ending + (f" in {name}" if name else "")
        message += ", so only its calls up to there were checked."
        finding = Finding.error(Code.CRASHED, "the program", message, "See its output above.")
        yield Found(Group.AS_IT_RUNS if name else Group.UNCHECKED, Cause.CALL, finding, location)


def _save_cases(report: Report, place: Path | None) -> None:
    """In a new folder, so that no earlier case is lost."""
    files = {found.case for found in report.found if found.case}
    if not files:
        return
    folder, saved = Path(tempfile.mkdtemp(prefix="gridkit-check-", dir=place)).absolute(), {}
    for number, tried in enumerate((t for t in report.tried if t.case in files), 1):
        name = re.sub(r"\W", "_", tried.call.name.rpartition(".")[2])
        saved[tried.case] = folder / f"{number}-{name}.case"
        Case(tried.call, Case.load(tried.case).parcel).save(saved[tried.case])
    report.found = [replace(f, case=f.case and saved[f.case]) for f in report.found]


def _in_order(report: Report) -> Report:
    report.found.sort(key=lambda found: list(Group).index(found.group))
    return report


def check_program(given: program.Program, options: Options, progress: Callable[[], Any]) -> Report:
    """`progress` opens the display, which must wait until the program has done its printing."""
    with tempfile.TemporaryDirectory(prefix="gridkit-") as scratch:
        folder = Folder(Path(scratch))
        status = program.run(given, folder)
        report = Report(status, was_stopped=status is None)
        try:
            with progress() as update:
                _try_all(folder, options, update, report)
        except KeyboardInterrupt:  # What is known by now is worth a report.
            finding = Finding.warning(Code.UNCHECKED, "the other calls", "Ctrl-C ended the checks.")
            report.found.append(Found(Group.UNCHECKED, Cause.CALL, finding))
        _judge(report)
        report.found += list(_of_the_run(folder, report))
        _save_cases(report, options.cases)
    return _in_order(report)


def check_case(file: Path, options: Options) -> Report:
    report = Report(tried=[_try(Case.load(file).call, file.absolute(), options, None)])
    _judge(report)
    return _in_order(report)
