"""Finds the calls that a newer standard's library may take from a project's own function.

The compiler says nothing when std's function is the better match. Types are not known here, so a
call counts unless its text or its scope shows that it is safe.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from gridkit.base.findings import Code, Finding
from gridkit.extensions.repairs.lookup.mentions import Mention, mentions
from gridkit.extensions.repairs.lookup.scopes import Outline, Using
from gridkit.extensions.repairs.lookup.std_names import StdFunction
from gridkit.extensions.repairs.source import Source

PREFIX = "own_"  # Of a function that has been renamed.

_NUMBER = re.compile(
    r"(?:(?:const|unsigned|long|short|int|char|bool|float|double|size_t|u?int\d+_t)\b\s*)+"
    r"\w*\s*(?:=.*)?"
)
# No number converts to these.
_VECTOR = re.compile(r"\b(?:u?(?:char|short|int|long)|float|double|(?:__)?half)[234]\b|\bTensor\b")
_CONTAINERS = (
    r"vector|string|array|list|deque|valarray|pair|tuple|complex|function|atomic"
    r"|(?:shared|unique)_ptr|(?:unordered_)?(?:map|set)"
)
_VIEW = r"\w*ArrayRef|TensorList|string_view|[sS]pan"  # A container converts to these.
_ITERATOR = r".*\bc?(?:begin|end)\(\w*\)"
# These take their arguments by a reference that fits better than a const one.
_TAKE_ANYTHING = ("exchange", "as_const", "make_unique", "make_any", "make_optional")
_REPORTED = re.compile(
    r"(?P<place>(?P<use>/[^:\n]+):\d+): (?P<message>expected `(?P<name>\w+)` to reach the "
    r"project's own function \((?P<own>/[^:\n]+):\d+, for (?P<unit>/[^:\n]+)\): found.*)"
)


@dataclass(frozen=True)
class Rivalry:
    function: StdFunction
    own: Mention
    use: Mention
    unit: Source

    def finding(self, reason: str = "") -> Finding:
        name = self.function.name
        message = (
            f"expected `{name}` to reach the project's own function "
            f"({self.own.source.path}:{self.own.line}, for {self.unit.path}): found that "
            f"std::{name} of C++{self.function.year % 100} may take its place without an error. "
            f"{reason}"
        )
        place = f"{self.use.source.path}:{self.use.line}"
        return Finding.error(Code.SOURCE_OR_HEADERS, place, message.strip(), fix_for(name))


def fix_for(name: str) -> str:
    return f"Rename the project's `{name}` and its calls. Where std's is meant, write std::{name}."


def reported_in(log: str) -> list[re.Match[str]]:
    """The findings that stopped a build. The groups are place, message, name, use, own and unit."""
    return list({found[0]: found for found in _REPORTED.finditer(log)}.values())


class Reader:
    """Reads each file once, however many units include it."""

    def __init__(self) -> None:
        self._outlines: dict[Source, Outline] = {}
        self._mentions: dict[tuple[Source, str], list[Mention]] = {}
        self._called: dict[Source, set[str]] = {}

    def outline(self, source: Source) -> Outline:
        if source not in self._outlines:
            self._outlines[source] = Outline(source)
        return self._outlines[source]

    def called(self, source: Source) -> set[str]:
        """The words before a bracket, other than members. It spares most files a closer look."""
        if source not in self._called:
            words = re.findall(r"(?<![\w.])(\w+)\s*\(", source.code)
            self._called[source] = {word.removeprefix(PREFIX) for word in set(words)}
        return self._called[source]

    def mentions(self, source: Source, name: str) -> list[Mention]:
        if (source, name) not in self._mentions:
            is_there = name in source.code
            found = mentions(self.outline(source), f"(?:{PREFIX})?{name}") if is_there else []
            self._mentions[source, name] = found
        return self._mentions[source, name]


class NameInUnit:
    """One name in one source file and the project's headers that it includes."""

    def __init__(self, function: StdFunction, files: list[Source], reader: Reader) -> None:
        self.function, self._files, self._reader = function, files, reader
        found = [each for source in files for each in reader.mentions(source, function.name)]
        # Renamed ones count, so that a call which the renaming missed is found.
        self.own = [m for m in found if m.role == "function" and "std" not in m.scope.namespace]
        self.members = [m for m in found if m.role == "member"]
        self.variables = [m for m in found if m.role == "variable"]
        self._used: dict[Mention, set[str]] = {}
        classes = {member.scope.name for member in self.members if member.scope.kind == "class"}
        self.uses = [
            use
            for use in found
            if use.role == "use"
            and use.spelling == function.name
            and not (use.qualifier is None and classes & {s.name for s in use.scope.outwards})
        ]

    def rivalry(self) -> Rivalry | None:
        counts = self.function.counts
        owns = [own for own in self.own if own.shares_a_count(counts)]
        if not owns or self._asks_for_std():
            return None
        may_lose = functools.cache(self._may_lose)
        for use in filter(self._may_mean_std, self.uses):
            for own in owns:
                if use.shares_a_count(own.counts) and self._sees_both(use, own) and may_lose(own):
                    return Rivalry(self.function, own, use, self._files[0])
        return None

    def _may_mean_std(self, use: Mention) -> bool:
        # Of those that take objects std has only templates, which need a call to be chosen.
        is_chosen = use.arguments is not None or not self.function.objects
        return is_chosen and use.shares_a_count(self.function.counts)

    def _search(self, pattern: str) -> Iterator[re.Match[str]]:
        return (found for source in self._files for found in re.finditer(pattern, source.code))

    def _asks_for_std(self) -> bool:
        """Whether the project keeps its own only for standards that lack the function."""
        return any(
            self._reader.outline(own.source).is_only_for_older_standards(own.start)
            for own in self.own
        )

    def _may_lose(self, own: Mention) -> bool:
        parameters = own.arguments or ()
        if "__global__" in own.head:
            return False
        if self.function.objects:
            return not any(map(_NUMBER.fullmatch, parameters[: self.function.objects]))
        if self.function.name in _TAKE_ANYTHING:
            return True
        return not any(self._takes_no_number(each) for each in parameters if "=" not in each)

    def _takes_no_number(self, parameter: str) -> bool:
        if "*" in parameter:
            return self.function.name not in ("midpoint", "clamp", "bit_cast")
        if _NUMBER.fullmatch(parameter):
            return False
        words = set(re.findall(r"\w+", parameter))
        return bool(_VECTOR.search(parameter)) or any(map(self._is_closed, words & self._classes))

    @cached_property
    def _classes(self) -> set[str]:
        return {found[1] for found in self._search(r"\b(?:struct|class)\s+(\w+)\s*[:{]")}

    def _is_closed(self, name: str) -> bool:
        """Whether the class has no constructor that converts a single argument."""
        converting = (
            rf"(explicit\s+)?\b{name}\s*\((?!\s*(?:const\s+)?{name}\b)[^,()]+(?:\)|,[^,()]*=)"
        )
        return all(found[1] for found in self._search(converting))

    def _sees_both(self, use: Mention, own: Mention) -> bool:
        if use.qualifier is not None:
            return use.qualifier == "" and self.function.is_global
        return self._meet_in_the_global_namespace(use, own) or self._brings_std_along(use, own)

    def _meet_in_the_global_namespace(self, use: Mention, own: Mention) -> bool:
        """There `using namespace` puts its names. A namespace that has the name hides them."""
        around = use.scope.namespace
        if any(around[: len(namespace)] == namespace for namespace in self._hiding):
            return False
        used = self._namespaces_used_at(use)
        if not (self.function.is_global or "std" in used):
            return False
        home = own.scope.namespace
        if around[: len(home)] == home or home[-1] in used:
            return True
        by_argument = self.function.objects and "template" not in own.head
        return bool(by_argument) or self._is_brought_in_by_name

    @cached_property
    def _hiding(self) -> set[tuple[str, ...]]:
        plain = (own for own in self.own if own.spelling == self.function.name)
        return {own.scope.namespace for own in plain} - {()}

    @cached_property
    def _is_brought_in_by_name(self) -> bool:
        declared = (use for use in self.uses if use.qualifier != "std" and not use.scope.namespace)
        return any(re.search(r"\busing\s[\w:]*$", use.head) for use in declared)

    @cached_property
    def _usings(self) -> list[tuple[Source, Using]]:
        files = (source for source in self._files if "using namespace" in source.code)
        return [(file, using) for file in files for using in self._reader.outline(file).usings]

    def _namespaces_used_at(self, use: Mention) -> set[str]:
        if use not in self._used:
            found = (using for source, using in self._usings if self._reaches(source, using, use))
            self._used[use] = {using.name for using in found}
        return self._used[use]

    def _reaches(self, source: Source, using: Using, use: Mention) -> bool:
        scope = using.scope
        if "macro" in (use.scope.kind, scope.kind) or scope in use.scope.outwards:
            return True
        if scope.kind != "namespace":
            return False
        is_too_late = source is self._files[0] and source is not use.source and using.is_last
        return not is_too_late and use.scope.namespace[: len(scope.namespace)] == scope.namespace

    def _brings_std_along(self, use: Mention, own: Mention) -> bool:
        """An argument of one of std's types makes the compiler look in std too."""
        name = self.function.name
        takes_objects = self.function.objects or name == "clamp" or name in _TAKE_ANYTHING
        if not (takes_objects and use.arguments):
            return False
        types = self._std_types(use)
        if re.search(rf"{types}|\b(?:{_VIEW})\b", " ".join(own.arguments or ())):
            return True
        objects = _declared_with(types, use.source)
        for argument in use.arguments:
            if argument.lstrip("&*") in objects or re.match(rf"{types}|{_ITERATOR}", argument):
                return True
        # Through `auto` or a template, any container of the file may reach such a helper.
        is_helper = not own.scope.namespace or own.source is self._files[0]
        is_generic = "template" in own.head and "__device__" not in own.head
        is_exposed = self.function.objects and is_helper and is_generic
        return bool(is_exposed and re.search(types, use.source.code))

    def _std_types(self, use: Mention) -> str:
        """A pattern for std's containers, the project's names for them, and their heirs."""
        prefix = "(?:std::)?" if "std" in self._namespaces_used_at(use) else "std::"
        return rf"(?<![\w:])(?:{'|'.join([f'{prefix}(?:{_CONTAINERS})', *self._aliases])})\b"

    @cached_property
    def _aliases(self) -> list[str]:
        return sorted({name for source in self._files for name in _aliases_in(source)})


@functools.lru_cache(maxsize=64)
def _declared_with(types: str, source: Source) -> set[str]:
    return set(re.findall(rf"{types}(?:\s*<[^;()]*?>)?[\s&*]*(?:const\b[\s&]*)?(\w+)", source.code))


def _aliases_in(source: Source) -> set[str]:
    container = rf"std::(?:{_CONTAINERS})\b"
    patterns = (
        rf"using\s+(\w+)\s*=\s*{container}",
        rf"using\s+std::({_CONTAINERS})\s*;",
        rf"typedef\s+{container}[^;]*\b(\w+)\s*;",
        rf"(?:struct|class)\s+(\w+)\s*:\s*(?:public\s+)?{container}",
    )
    if not re.search(container, source.code):
        return set()
    return {name for pattern in patterns for name in re.findall(pattern, source.code)} - {"type"}


def find(units: Iterable[list[Source]], functions: list[StdFunction]) -> list[Rivalry]:
    """The first for each function. A unit is a source file, followed by the project's headers."""
    reader = Reader()
    found: dict[StdFunction, Rivalry] = {}
    for files in units:
        called = set().union(*map(reader.called, files))
        for function in functions:
            is_open = function.name in called and function not in found
            if is_open and (rivalry := NameInUnit(function, files, reader).rivalry()):
                found[function] = rivalry
    return list(found.values())
