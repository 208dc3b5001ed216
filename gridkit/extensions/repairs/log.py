"""The errors in the output of gcc, clang and nvcc, each at its place in the project."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gridkit.extensions.repairs.source import Source, Tree

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_QUOTES = str.maketrans('\u2018\u2019"`', "''''")
_PLACE = re.compile(
    r"\s*(?:In file included from |from )?(?P<file>[^\s:(][^:]*?)"
    r"(?::(?P<line>\d+)(?::\d+)?[:,]|\((?P<nvcc_line>\d+)\):)\s*(?P<rest>.*)"
)
_INSTANTIATED = re.compile(r"at line (?P<line>\d+) of (?P<file>.+?)\s*$")
_ERROR = re.compile(r"(?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)")
_NAME = r"'(?P<name>[\w:]+)'"
_SCOPE = r"'(?P<scope>[\w:]+)'"
_UNKNOWN = [
    re.compile(pattern)
    for pattern in (
        rf"{_NAME} is not a member of {_SCOPE}",
        rf"{_NAME} in namespace {_SCOPE} does not name",
        rf"namespace {_SCOPE} has no member(?: class)? {_NAME}",
        rf"no (?:member|type|template) named {_NAME} in namespace {_SCOPE}",
        rf"{_NAME} (?:was not declared|has not been declared|does not name a type|undeclared)",
        rf"no arguments to {_NAME} that depend",
        rf"identifier {_NAME} is undefined",
        rf"(?:undeclared identifier|unknown type name) {_NAME}",
    )
]
_MISSING_HEADER = re.compile(
    r"(\S+): No such file|cannot open source file '(\S+)'|'(\S+)' file not found"
)
# These name nothing, so any qualified name on the line may be the cause.
_VAGUE = re.compile(
    r"must be a class or namespace name|incomplete type|is not a template|expected template-name"
    r"|not a class or struct name|qualified name is not allowed|has not been declared"
)


@dataclass(frozen=True)
class Error:
    source: Source
    line: int
    message: str  # With ' for every kind of quote.

    @property
    def code(self) -> str:
        return self.source.line(self.line)

    @property
    def missing_header(self) -> str:
        """Empty for any other error."""
        found = _MISSING_HEADER.search(self.message)
        return "".join(found.groups("")) if found else ""

    @property
    def unknown_names(self) -> list[str]:
        """What the compiler did not know, with namespaces, such as std::sort."""
        names = []
        for pattern in _UNKNOWN:
            if found := pattern.search(self.message):
                names.append("::".join(filter(None, map(found.groupdict().get, ("scope", "name")))))
        if _VAGUE.search(self.message):
            names += re.findall(r"\b\w+(?:::\w+)+", self.code)
        return names


def _source(tree: Tree, name: str) -> Source | None:
    """A relative name starts from the project, or from a build folder that is not known."""
    if source := tree.at(tree.project / name):
        return source
    matches = [] if Path(name).is_absolute() else tree.ending_in(name)
    return matches[0] if len(matches) == 1 else None


def _places(lines: list[str], tree: Tree) -> Iterator[tuple[Source | None, int, str]]:
    for line in lines:
        if found := _PLACE.match(line):
            number = int(found["line"] or found["nvcc_line"])
            yield _source(tree, found["file"]), number, found["rest"]
        elif found := _INSTANTIATED.search(line):
            yield _source(tree, found["file"]), int(found["line"]), "note: in expansion"


def errors(log: str, tree: Tree) -> list[Error]:
    """An error in one of torch's macros or templates is put where the project uses that."""
    found = []
    homeless = None
    lines = [line for line in _COLOUR.sub("", log).splitlines() if len(line) < 4000]
    for source, number, rest in _places(lines, tree):
        if error := _ERROR.match(rest):
            homeless = error[1].translate(_QUOTES)
        elif not rest.startswith("note: in expansion"):
            continue
        if source and homeless:
            found.append(Error(source, number, homeless))
            homeless = None
    return list(dict.fromkeys(found))
