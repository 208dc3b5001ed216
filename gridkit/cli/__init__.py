"""The `gridkit` command. Exit status: 0 fine, 1 a problem was found, 2 wrong usage or input."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import gridkit
from gridkit.base.cache import finding_for
from gridkit.base.findings import FindingError, UsageError
from gridkit.base.masking import masked


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(masked(message))


def _parser() -> argparse.ArgumentParser:
    from gridkit.cli import arch, cache, check, doctor, env, explain, install, rebuild, selftest

    parser = _Parser(prog="gridkit", description=gridkit.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"gridkit {gridkit.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (arch, selftest, rebuild, doctor, explain, install, check, env, cache):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _dependencies() -> str:
    """But for torch, which the commands do not need, and which has to be chosen for the GPU."""
    from importlib import metadata

    try:
        listed = metadata.requires("gridkit-torch") or []
    except metadata.PackageNotFoundError:
        return shlex.quote(str(Path(__file__).parents[2]))  # A checkout.
    wanted = (line for line in listed if "extra ==" not in line and not line.startswith("torch"))
    return shlex.join(wanted)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        end = words.index("--") if "--" in words and words[0] == "install" else len(words)
        parser = _parser()
        args, unknown = parser.parse_known_args(words[:end])
        if words[0] == "install":  # argparse takes only one run of positional arguments.
            while unknown and not unknown[0].startswith("-"):
                args.targets.append(unknown.pop(0))
        if unknown:
            hint = ". Put options for pip after --" if words[0] == "install" else ""
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        args.passed_on = words[end + 1 :]
        status: int = args.run(args)
    except ModuleNotFoundError as error:
        fix = f"Install gridkit's dependencies: pip install {_dependencies()}"
        print(f"gridkit: error: {error}.\nFix: {fix}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        return 1  # Whoever read the output has left.
    except (FindingError, OSError) as error:
        from gridkit.cli import output

        findings = [finding_for(error)] if isinstance(error, OSError) else error.findings
        output.print_findings(output.console(stderr=True), findings)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return status
