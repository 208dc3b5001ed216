"""List or clear what gridkit has fetched, built and logged, or fetch ahead for an offline node."""

import argparse
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict

from gridkit.base import cache, environment
from gridkit.base.findings import Code, Finding, FindingError, UsageError
from gridkit.cli import output
from gridkit.toolchain import cache_contents, parts
from gridkit.toolchain.cache_contents import Entry
from gridkit.toolchain.fetching import kept


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear", "fill"), default="list")
    what = "kinds to list or clear, such as toolchains (all by default), or parts to fetch"
    parser.add_argument("names", nargs="*", metavar="NAME", help=what)
    parser.epilog = "For a node without a network: gridkit cache fill cuda-12.4 gcc-12"


def _refuse(action: str, expected: Collection[str], found: str) -> UsageError:
    message = f"expected some of {', '.join(sorted(expected))}; found {found}."
    return UsageError(Finding.error(Code.SETTING, f"gridkit cache {action}", message))


def _check_names(action: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise _refuse(action, known, repr(name))


def _fill(names: Sequence[str]) -> None:
    known = {part.name: part for part in parts.KNOWN}
    if not names:
        raise _refuse("fill", known, "no name")
    _check_names("fill", names, known)
    if environment.switch(os.environ, "GRIDKIT_FETCH") is False:
        message, fix = "is 0, which forbids fetching.", "Run: unset GRIDKIT_FETCH"
        raise UsageError(Finding.error(Code.SETTING, "GRIDKIT_FETCH", message, fix))
    wanted = [known[name] for name in names]
    for part in wanted:
        kept.ensure(part, "it was asked for.", wanted, output.console(stderr=True).print)


def _print(entries: Sequence[Entry], verb: str) -> None:
    out = output.console()
    for entry in entries:
        out.print(output.printable(f"{entry.bytes / 1e6:8.1f} MB  {entry.kind}/{entry.name}"))
    total = sum(entry.bytes for entry in entries)
    out.print(output.printable(f"{total / 1e6:8.1f} MB  {verb} {cache.folder()}"))


def run(args: argparse.Namespace) -> int:
    if args.action == "fill":
        _fill(args.names)
        kinds = ["toolchains"]
    else:
        _check_names(args.action, args.names, cache_contents.KINDS)
        kinds = list(dict.fromkeys(args.names)) or list(cache_contents.KINDS)
    is_clearing = args.action == "clear"
    visit = cache_contents.clear if is_clearing else cache_contents.entries
    try:
        entries = [entry for kind in kinds for entry in visit(kind)]
        strangers = list(map(str, cache_contents.strangers()))
    except OSError as error:
        message, fix = f"{error}.", "Run this as the owner of the cache, where it is writable."
        raise FindingError(Finding.error(Code.UNREADABLE, "the cache", message, fix)) from None
    if args.json:
        key = "deleted" if is_clearing else "entries"
        listed = list(map(asdict, entries))
        report = {"folder": str(cache.folder()), key: listed}
        output.print_json(report | {"left_alone": strangers})
    else:
        _print(entries, "deleted from" if is_clearing else "in")
        for path in strangers:
            output.console().print(
                output.printable(f"Left alone, as a link or not gridkit's: {path}")
            )
    return 0
