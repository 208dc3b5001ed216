"""python -m gridkit.compat: runs a script, and every Python that it starts, after install()."""

import argparse
import os
import sys

from gridkit.base import startup
from gridkit.compat import _imports
from gridkit.compat._libraries import LIBRARIES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m gridkit.compat",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program with gridkit in the place of GRNet's extensions, spconv, "
        "MinkowskiEngine, TorchSparse and FlexGEMM.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--libraries",
        help=f"only some of {','.join(LIBRARIES)}. An installed FlexGEMM is replaced only if named",
    )
    parser.add_argument("--minkowski-version", default="0.5", help="0.5 (the default) or 0.4")
    parser.add_argument("--spconv-version", default="2", help="2 (the default), 2.1 or 1.2")
    parser.add_argument(
        "--torchsparse-version", help="1.4, 2.0 or 2.1. Without it, TorchSparse is left alone"
    )
    parser.add_argument(
        "--duplicates", choices=_imports.DUPLICATES, help="how to merge spconv's equal indices"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    # From the command line itself, as argparse drops a "--" that is meant for the program.
    program = _program_in(sys.argv[1:])
    if program in ([], ["-m"]):
        parser.error("expected a script to run, or -m MODULE")
    try:
        versions = {
            option: _imports.release(library, given)
            for library, option in _imports.VERSION_OPTIONS.items()
            if (given := getattr(args, option)) is not None
        }
        _imports.chosen(args.libraries, versions.get("torchsparse_version"))
    except ValueError as error:
        parser.error(str(error))
    options = {"libraries": args.libraries, "duplicates": args.duplicates, **versions}
    # Spawned workers import the script again in a new Python, which only the environment reaches.
    path = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    environment = os.environ | startup.variables("_GRIDKIT_COMPAT", options, path)
    # The whole command line is: python FLAGS -m gridkit.compat ARGUMENTS.
    from_dash_m = len(sys.argv) + 1
    flags = sys.orig_argv[1:-from_dash_m]
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S are not supported. Call install() in the script")
    os.execve(sys.executable, [sys.executable, *flags, *program], environment)


def _program_in(words: list[str]) -> list[str]:
    """What follows the command's own options, each of which takes one value."""
    value_is_due = False
    for at, word in enumerate(words):
        is_option = word.startswith("--")
        if not is_option and not value_is_due:
            return words[at:]
        value_is_due = is_option and word != "--" and "=" not in word
    return []


if __name__ == "__main__":
    main()
