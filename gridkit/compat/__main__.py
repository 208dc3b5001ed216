"""python -m gridkit.compat: runs a script, and every Python that it starts, after install()."""

import argparse
import json
import os
import sys
from pathlib import Path

from gridkit.compat import _imports


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m gridkit.compat",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a program with gridkit in the place of GRNet's extensions, spconv and "
        "MinkowskiEngine.",
        allow_abbrev=False,
    )
    parser.add_argument("--libraries", help=f"only some of {','.join(_imports.LIBRARIES)}")
    parser.add_argument("--minkowski-version", default="0.5", help="0.5 (the default) or 0.4")
    parser.add_argument(
        "--duplicates", choices=_imports.DUPLICATES, help="how to merge spconv's equal indices"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args()
    # From the command line itself, as argparse drops a "--" that is meant for the program.
    given = sys.argv[1:]
    start = next((i for i in range(len(given)) if _starts_program(given, i)), len(given))
    program = given[start:]
    if program in ([], ["-m"]):
        parser.error("expected a script to run, or -m MODULE")
    try:
        options = {
            "libraries": _imports.chosen(args.libraries),
            "minkowski_version": _imports.release(args.minkowski_version),
            "duplicates": args.duplicates,
        }
    except ValueError as error:
        parser.error(str(error).removeprefix("install: "))
    # Spawned workers import the script again in a new Python, which only the environment reaches.
    here = Path(__file__).parent
    request = {"prefix": sys.prefix, "root": str(here.parents[1]), "options": options}
    path = os.pathsep.join(filter(None, [str(here / "_startup"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "_GRIDKIT_COMPAT": json.dumps(request)}
    flags = sys.orig_argv[1 : -len(sys.argv) - 1]
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S are not supported. Call install() in the script")
    os.execve(sys.executable, [sys.executable, *flags, *program], environment)


def _starts_program(given: list[str], at: int) -> bool:
    """Each of the command's own options takes one value."""
    is_value = at > 0 and given[at - 1].startswith("--") and given[at - 1] != "--"
    return not given[at].startswith("--") and not (is_value and "=" not in given[at - 1])


if __name__ == "__main__":
    main()
