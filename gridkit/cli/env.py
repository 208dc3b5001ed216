"""Print the settings for building an extension against this torch, as shell exports."""

import argparse
import os
import shlex
from dataclasses import asdict, replace

from gridkit.cli import options, output
from gridkit.extensions.plan import Setup
from gridkit.extensions.repairs import variables_for_any_project
from gridkit.extensions.settings import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Use it as: eval "$(gridkit env)"'
    options.add_gpu(parser, "build")
    parser.add_argument(
        "--no-repair", action="store_true", help="leave out the repairs of old code"
    )


def _for_the_hook(setup: Setup, repair: bool) -> dict[str, str]:
    """It limits the jobs, and makes the repairs that need no edit."""
    env = {**os.environ, **setup.variables}
    if not repair:
        return setup.request(repair).variables(env)
    settings = variables_for_any_project(setup, env, create=True)
    # Under setuptools torch's headers come before CPATH, so the hook puts ours in front.
    overlay = settings["CPATH"].rpartition(os.pathsep)[2]
    hook = replace(setup.request(repair), overlay=overlay)
    return settings | hook.variables(env)


def run(args: argparse.Namespace) -> int:
    errors = output.console(stderr=True)
    setup = prepare(options.gpus(args), errors.print)
    output.print_findings(errors, setup.notices)
    variables = setup.variables | _for_the_hook(setup, not args.no_repair)
    if args.json:
        findings = list(map(asdict, setup.notices))
        output.print_json({"schema": 1, "variables": variables, "findings": findings})
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
    return 0
