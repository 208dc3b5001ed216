"""Print the settings for building an extension against this torch, as shell exports."""

import argparse
import shlex
from dataclasses import asdict

from gridkit.cli import options, output
from gridkit.extensions.settings import exports, prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Use it as: eval "$(gridkit env)"'
    options.add_gpu(parser, "build")
    parser.add_argument(
        "--no-repair", action="store_true", help="leave out the repairs of old code"
    )


def run(args: argparse.Namespace) -> int:
    errors = output.console(stderr=True)
    setup = prepare(options.gpus(args), errors.print)
    output.print_findings(errors, setup.notices)
    variables = exports(setup, not args.no_repair)
    if args.json:
        findings = list(map(asdict, setup.notices))
        output.print_json({"variables": variables, "findings": findings})
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
    return 0
