"""The namespaces, classes and blocks of a file, as far as its braces show them."""

import bisect
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gridkit.extensions.repairs.source import Source, blank

_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?P<word>\w*)(?:\\\r?\n|[^\n])*", re.M)
_MACRO_NAME = re.compile(r".*?define\s+\w+(?:\([^)]*\))?", re.S)
# Libraries such as Thrust and pybind11 open their namespaces with macros.
_EDGE = re.compile(
    rf"{_DIRECTIVE.pattern}|(?P<opens>\{{|(?:NAMESPACE_BEGIN|BEGIN_NAMESPACE)\w*)"
    r"|(?P<closes>\}|(?:NAMESPACE_END|END_NAMESPACE)\w*)",
    re.M,
)
_NAMESPACE = re.compile(r"(\binline\s+)?\bnamespace\b\s*([\w:]*)\s*$|\bextern\s*$")
_CLASS = re.compile(
    r"\b(?:class|struct|union)\s+(?:\w+(?:\(\w*\))?\s+)*?(\w+)\s*(?:final\s*)?(:|$)"
)
_METHOD = re.compile(r"(\w+)\s*::\s*(?:~?\w+|operator\W+)\s*\(")
_ANGLES = re.compile(r"(?<=\w)\s*<[\w\s:,*&|!+=.()-]*>")
_USING = re.compile(r"\busing\s+namespace\s+(?:\w*::)*(\w+)")
_IF_OLDER = re.compile(r"__cplusplus\s*<|(?:ndef|!\s*defined)\W*__cpp_lib_")
_IF_NEWER = re.compile(r"__cplusplus\s*>|(?:ifdef|if\s+defined|if)\W+__cpp_lib_")


def without_angles(code: str) -> str:
    """Without template arguments, whose commas and signs mislead."""
    while (shorter := _ANGLES.sub(" ", code)) != code:
        code = shorter
    return code


@dataclass(eq=False)
class Scope:
    kind: Literal["namespace", "class", "block", "macro", "directive"]
    start: int
    end: int
    parent: "Scope | None" = None
    name: str = ""  # For the body of a method, that of its class.
    inherits: bool = False  # Whether members of another class may be in sight.

    @cached_property
    def outwards(self) -> tuple["Scope", ...]:
        return (self, *(self.parent.outwards if self.parent else ()))

    @cached_property
    def namespace(self) -> tuple[str, ...]:
        """Without the anonymous and inline ones, whose names belong to the one around them."""
        own = self.name.split("::") if self.kind == "namespace" and self.name else []
        return (*(self.parent.namespace if self.parent else ()), *own)


class Using(NamedTuple):
    """A `using namespace`."""

    name: str
    scope: Scope
    is_last: bool  # Whether no #include follows it.


class Outline:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._statements = _DIRECTIVE.sub(lambda found: blank(found[0]), source.code)
        self._starts, self._scopes = [0], [Scope("namespace", 0, len(source.code))]
        self._for_older: list[range] = []
        self._read()

    def _enter(self, position: int, scope: Scope) -> None:
        self._starts.append(position)
        self._scopes.append(scope)

    def _read(self) -> None:
        scope = self._scopes[0]
        conditions: list[tuple[re.Match[str], Scope]] = []
        for edge in _EDGE.finditer(self.source.code):
            if edge["opens"]:
                scope = self._opened(edge, scope)
            elif edge["closes"]:
                if scope.parent:
                    scope.end, scope = edge.start(), scope.parent
            elif macro := edge["word"] == "define" and _MACRO_NAME.match(edge[0]):
                body = edge.start() + macro.end()
                self._enter(edge.start(), Scope("macro", body, edge.end(), scope))
            else:
                self._enter(edge.start(), Scope("directive", *edge.span(), scope))
                scope = self._follow(edge, scope, conditions)
            self._enter(edge.end(), scope)

    def _follow(
        self, edge: re.Match[str], scope: Scope, conditions: list[tuple[re.Match[str], Scope]]
    ) -> Scope:
        """Each branch of an #if starts in the same scope, since each may open a brace."""
        if edge["word"].startswith("if"):
            conditions.append((edge, scope))
        elif conditions and edge["word"] in ("else", "elif", "endif"):
            opening, at_opening = conditions[-1]
            if _IF_OLDER.search(opening[0]):
                self._for_older.append(range(opening.end(), edge.start()))
            if edge["word"] == "endif":
                conditions.pop()
                return scope
            if _IF_NEWER.search(opening[0]):
                end = self.source.code.find("endif", edge.end())
                self._for_older.append(range(edge.end(), end))
            return at_opening
        return scope

    def _opened(self, edge: re.Match[str], parent: Scope) -> Scope:
        place = (edge.end(), len(self.source.code), parent)
        if edge[0] != "{":
            return Scope("namespace", *place, name=edge[0])
        head = without_angles(self.head(edge.start()))
        if found := _NAMESPACE.search(head):
            return Scope("namespace", *place, name="" if found[1] else found[2] or "")
        if found := _CLASS.search(head):
            return Scope("class", *place, name=found[1], inherits=bool(found[2]))
        method = _METHOD.search(head) if parent.kind == "namespace" else None
        return Scope("block", *place, name=method[1] if method else "", inherits=bool(method))

    def scope_at(self, position: int) -> Scope:
        return self._scopes[bisect.bisect_right(self._starts, position) - 1]

    def head(self, position: int) -> str:
        """The statement up to `position`."""
        scope = self.scope_at(position)
        code = self.source.code if scope.kind == "macro" else self._statements
        start = scope.start
        for mark in ";{}":
            start = max(start, code.rfind(mark, start, position) + 1)
        return code[start:position].replace("\\", " ")

    def is_only_for_older_standards(self, position: int) -> bool:
        return any(position in branch for branch in self._for_older)

    @cached_property
    def usings(self) -> list[Using]:
        includes_end = max((include.end() for include in self.source.includes()), default=0)
        found = _USING.finditer(self.source.code)
        return [Using(u[1], self.scope_at(u.start()), u.start() > includes_end) for u in found]
