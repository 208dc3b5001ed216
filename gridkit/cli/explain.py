"""Name the likely causes in a build log, a traceback or a pasted report."""

import argparse
import os
import sys

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.cli import output
from gridkit.diagnose.explain.engine import Explanation, explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log",
        nargs="?",
        default="-",
        help="text, a notebook, gzip or zip; or - for standard input (default)",
    )


def _read(name: str) -> Explanation:
    if name == "-":
        if sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D.", file=sys.stderr)
        return explain(sys.stdin.buffer, cures=True)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            return explain(file, cures=True)
    except OSError as error:
        message = f"expected a log file, but: {error.strerror}."
        fix = "Give the file's path, or pipe the text into `gridkit explain`."
        raise UsageError(Finding.error(Code.SETTING, name, message, fix)) from None


def _print(explanation: Explanation) -> None:
    out = output.console()
    for finding, hit in explanation.findings:
        output.print_findings(out, [finding], hit.line)
    if first := explanation.unexplained:
        out.print(output.printable(f"The first error is at {first.where}. Its cause is unknown."))
        out.print(f"  > {output.printable(first.line)}")
        out.print("If it concerns an extension, `gridkit doctor` examines the environment.")
    elif not explanation.has_text:
        out.print(
            "The log is empty. Errors go to standard error, so pipe them with 2>&1, and save a "
            "notebook with its outputs."
        )
    elif not explanation.findings:
        out.print("No known cause is in this log. `gridkit doctor` examines the environment.")


def run(args: argparse.Namespace) -> int:
    explanation = _read(args.log)
    if args.json:
        output.print_json(explanation.to_json())
    else:
        _print(explanation)
    return 1 if explanation.has_error else 0
