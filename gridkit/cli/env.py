"""Print the settings for building an extension against this torch, or run a command with them."""

import argparse
import os
import shlex
from dataclasses import asdict

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.cli import options, output
from gridkit.extensions.settings import exports, prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Use it as: gridkit env python train.py, or eval "$(gridkit env)"'
    options.add_gpu(parser, "build")
    parser.add_argument(
        "--no-repair", action="store_true", help="leave out the repairs of old code"
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="a command to run with them, and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    errors = output.console(stderr=True)
    setup = prepare(options.gpus(args), errors.print)
    output.print_findings(errors, setup.notices)
    variables = exports(setup, not args.no_repair)
    if command := args.command[args.command[:1] == ["--"] :]:
        try:
            os.execvpe(command[0], command, os.environ | variables)
        except OSError as error:
            message = f"expected a command, but: {error.strerror}."
            fix = "Give it as you would alone, as in: gridkit env python train.py"
            raise UsageError(Finding.error(Code.SETTING, command[0], message, fix)) from None
    if args.json:
        findings = list(map(asdict, setup.notices))
        output.print_json({"variables": variables, "findings": findings})
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
    return 0
