"""Run a program, and check the calls that it makes into compiled extensions."""

import argparse
import itertools
import math
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from gridkit.base import cache
from gridkit.base.findings import Code, Finding, UsageError
from gridkit.check.causes import SKIPPABLE, Cause
from gridkit.cli import output

if TYPE_CHECKING:
    from gridkit.check.pipeline import Report

_HEADINGS = {
    "as_it_runs": "Wrong in this program as it runs",
    "other_inputs": "Silently wrong for other ordinary inputs",
    "crashes": "Crashes on other ordinary inputs",
    "unchecked": "Not checked",
    "refused": "Refused with an error",
}


def _amount(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _amount.__name__ = "number of 0 or more"  # For argparse's message.
    parser.allow_abbrev = False
    parser.usage = "gridkit check [OPTIONS] (SCRIPT | -m MODULE) [ARGS...], or FILE.case"
    for flag, default, unit, text in (
        ("--patience", 5, "SECONDS", "stop the program after this long without a new kind of call"),
        ("--keep-mib", 1024, "MIB", "the most that the kept calls may take"),
        ("--timeout", 120, "SECONDS", "after which a repeated call counts as hung"),
    ):
        words = f"{text} ({default})"
        parser.add_argument(flag, type=_amount, default=default, metavar=unit, help=words)
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=list(map(str, SKIPPABLE)),
        metavar="CHECK",
        help="leave out one of: %(choices)s",
    )
    parser.add_argument(
        "--cases",
        type=lambda text: Path(text).expanduser(),
        metavar="DIR",
        help="where the calls that repeat a finding are saved (the temporary folder)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def _refuse(subject: object, message: str, fix: str) -> UsageError:
    return UsageError(Finding.error(Code.SETTING, str(subject), message, fix))


def _words(args: argparse.Namespace) -> list[str]:
    """What follows `python`. That word itself is often typed too."""
    if args.module:
        return ["-m", *args.module, *args.script]
    words: list[str] = args.script[args.script[:1] == ["--"] :]
    if words and not os.path.exists(words[0]):
        commands = {"python": [], "python3": [], "torchrun": ["-m", "torch.distributed.run"]}
        if words[0] in commands and words[1:]:
            return commands[words[0]] + words[1:]
    if not words or not os.path.exists(os.path.expanduser(words[0])):
        found = "no such file" if words else "none"
        fix = "Give what you give to python, as in: gridkit check train.py --epochs 1"
        raise _refuse(next(iter(words), "check"), f"expected a Python program, found {found}.", fix)
    return [os.path.expanduser(words[0]), *words[1:]]


def _plural(count: int, word: str) -> str:
    return f"{count} {word}{'' if count == 1 else 's'}"


def _summary(report: "Report") -> str:
    functions = report.functions
    if not functions:
        if report.tried or any(not found.finding.is_error for found in report.found):
            return "No call of a compiled extension could be checked."
        unseen = "Calls inside TorchScript are not seen."
        return f"The program called no compiled extension, so nothing was checked. {unseen}"
    calls, trials = (sum(row[key] for row in functions) for key in ("calls", "trials"))
    names = ", ".join(row["name"] for row in functions)
    verdict = "" if not report.ok else " Nothing was found wrong."
    return f"Checked {_plural(calls, 'call')} in {_plural(trials, 'trial')}: {names}.{verdict}"


def _print(report: "Report") -> None:
    out = output.console()
    here = os.getcwd() + os.sep

    def short(text: str) -> str:
        return text if here == os.sep * 2 else text.replace(here, "")

    for group, members in itertools.groupby(report.found, lambda found: found.group):
        out.print(f"\n{_HEADINGS[group]}", style="bold")
        for found in members:
            finding = found.finding
            fix = finding.fix if finding.code == Code.LAUNCH_FAILED else short(finding.fix)
            shown = Finding(finding.code, finding.severity, finding.subject, finding.message, fix)
            output.print_findings(out, [shown], short(found.location) if finding.is_error else "")
            if found.case:
                out.print(
                    output.printable(f"  Again: gridkit check {shlex.quote(str(found.case))}")
                )
    out.print(f"\n{output.printable(_summary(report))}")
    if report.was_stopped:
        out.print("The program was stopped early. To see calls that come later, raise --patience.")


def run(args: argparse.Namespace) -> int:
    words = _words(args)
    if args.cases and (error := cache.obstacle(args.cases)):
        message = f"expected a folder for the cases, but: {error.strerror}."
        raise _refuse(args.cases, message, "Give another to --cases.")
    from gridkit.check import pipeline, program

    options = pipeline.Options(set(map(Cause, args.skip)), args.timeout, args.cases)
    if words[0].endswith(".case"):
        if words[1:]:
            message = f"expected one case, found more after it: {shlex.join(words[1:])}"
            raise _refuse(words[0], message, "Put the options first.")
        report = pipeline.check_case(Path(words[0]), options)
    else:
        given = program.Program(words, int(args.keep_mib * 2**20), args.patience, args.json)
        report = pipeline.check_program(given, options, output.progress)
    if args.json:
        output.print_json(report.to_json())
    else:
        _print(report)
    return 0 if report.ok else 1
