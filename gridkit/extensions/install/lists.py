"""Reads a file of requirements, or the pip part of an environment.yml."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import webencodings
import yaml
from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.extensions.install import pins

_MOST_BYTES = 2**22
_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_SOURCE = re.compile(r"[\w+]+://.*|file:.*|[^\s@=<>;]*/.*|\.{1,2}(\[.*\])?|.*\.(whl|zip|tar\.\w+)")


@dataclass
class Listed:
    # Folders, archives and URLs, each with whether it is to be editable.
    sources: list[tuple[str, bool]] = field(default_factory=list)
    named: list[str] = field(default_factory=list)  # Requirements of an index, as pip reads them.
    options: list[str] = field(default_factory=list)  # For pip, such as another index.
    of_conda: list[str] = field(default_factory=list)


def _refuse(path: Path, found: str, fix: str = "Correct the file.") -> UsageError:
    message = f"expected a list of requirements, found {found}."
    return UsageError(Finding.error(Code.SETTING, str(path), message, fix))


def _text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise _refuse(path, f"none: {error.strerror}", "Give the file's path.") from None
    if len(data) > _MOST_BYTES:
        raise _refuse(path, "more than 4 MiB", "Give another file.")
    return str(webencodings.decode(data, "utf-8")[0])


def _of_environment(path: Path, listed: Listed) -> Iterator[str]:
    try:
        for entry in yaml.safe_load(_text(path))["dependencies"]:
            if isinstance(entry, dict):
                yield from map(str, entry.get("pip") or [])
            else:
                listed.of_conda.append(str(entry))
    except (yaml.YAMLError, KeyError, TypeError):
        raise _refuse(path, "no conda environment with `dependencies`") from None


def _located(source: str, folder: Path) -> str:
    """pip starts a relative path from the current folder, and conda from the file's."""
    if re.match(r"[\w+]+://|[\w.\[\], -]+@", source):
        return source
    path = os.path.expanduser(source.removeprefix("file:"))
    is_beside = os.path.exists(folder / re.sub(r"\[.*\]$", "", path))
    return os.path.abspath(folder / path if is_beside else path)


def _add(line: str, path: Path, listed: Listed, around: tuple[Path, ...]) -> None:
    source, _, marker = line.partition(" ;") if " ;" in line else line.partition("; ")
    if marker and _SOURCE.fullmatch(source.strip().removeprefix("-e ")):
        try:
            if not Marker(marker).evaluate():
                return
        except InvalidMarker:
            raise _refuse(path, f"the line {line[:200]!r}") from None
        line = source.strip()
    option, value = found.groups() if (found := _OPTION.fullmatch(line)) else ("", line)
    if option in ("-r", "--requirement"):
        read(path.parent / value, listed, around)
    elif option in ("-c", "--constraint"):
        listed.options += [option, str(path.parent.absolute() / value)]
    elif option and option not in ("-e", "--editable"):
        listed.options += shlex.split(os.path.expandvars(line))
    elif option or _SOURCE.fullmatch(value) or (path.parent / value / "setup.py").is_file():
        listed.sources.append((_located(os.path.expandvars(value), path.parent), bool(option)))
    else:
        try:
            requirement = pins.parsed(line)
        except InvalidRequirement:
            raise _refuse(path, f"the line {line[:200]!r}") from None
        if requirement.marker is None or requirement.marker.evaluate():
            listed.named.append(line)


def read(path: Path, listed: Listed, around: tuple[Path, ...] = ()) -> Listed:
    """Adds to `listed`. `around` are the files that include this one."""
    if path.resolve() in around:
        raise _refuse(path, "a file that includes itself")
    if path.suffix in (".yml", ".yaml"):
        lines = list(_of_environment(path, listed))
    else:
        lines = re.sub(r"\\\r?\n", " ", _text(path)).splitlines()
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
        _add(line, path, listed, (*around, path.resolve()))
    return listed
