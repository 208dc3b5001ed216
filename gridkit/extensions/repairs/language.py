"""What C++17, C++20 or a changed macro makes an error of, in code whose meaning is plain."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gridkit.extensions.repairs import own_names
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.log import Error
from gridkit.extensions.repairs.rule import ARGUMENTS, Action, Replace, Rewrite, Rule
from gridkit.extensions.repairs.source import Source, Tree

_CLASH = re.compile(
    r"conflicts with|ambiguous|more than one instance|already been (declared|defined)"
    r"|redeclared|redefinition"
)


@dataclass(frozen=True)
class _NameTakenByStd(Rule):
    """For the clashes that are errors. own_names.py finds those that are not."""

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        taken = re.search(r"\b(lerp|midpoint|clamp|gcd|lcm|byte)\b", error.message)
        if not (taken and _CLASH.search(error.message)):
            return
        name = taken[1]
        nearby = tree.with_includes(error.source)
        owners = [error.source] if error.source.defines(name) else nearby
        owners = [source for source in owners if source.defines(name)]
        users: dict[Source, None] = {}
        for unit in (error.source, *tree.units):
            together = tree.with_includes(unit)
            if any(owner in together for owner in owners):
                users |= dict.fromkeys(together)
        # A macro may make a string of its argument, such as the function's name in Python.
        doubt = re.compile(rf"\bown_{name}\b|\b[A-Z][A-Z_\d]+\(\s*{name}\s*[,)]")
        if any(doubt.search(source.code) for source in users):
            return
        for source in users:
            # A library such as glm has one in its namespace, which callers qualify.
            has_another = re.search(r"\bnamespace\s+\w+\s*\{", source.code) and source.defines(name)
            if source in owners or not has_another:
                for found in re.finditer(rf"(?<![\w.])(?<!->)(?<!\w::){name}\b", source.code):
                    if not source.is_in_directive(found.start()):
                        yield Replace(source, *found.span(), f"own_{name}")


def _assertions(sources: list[Source]) -> set[str]:
    """torch's, and the project's macros that end in one. Another may end in an `if`."""
    code = "\n".join(re.sub(r"\\\r?\n", " ", source.code) for source in sources)
    macro = rf"^[ \t]*#[ \t]*define[ \t]+(\w+)\(.*?\b(\w+)[ \t]*\({ARGUMENTS}\)[ \t\r]*$"
    endings = [found.groups() for line in code.split("\n") if (found := re.match(macro, line))]
    names = {"AT_ASSERT", "AT_ASSERTM", "AT_ERROR"}
    while more := {name for name, last in endings if last in names} - names:
        names |= more
    return names


@dataclass(frozen=True)
class _MissingSemicolon(Rule):
    """torch's assertions used to expand to a block, which needed none."""

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        if not re.search(r"expected (a )?';'", error.message):
            return
        source = error.source
        names = "|".join(_assertions(tree.with_includes(source)))
        statement = re.compile(
            rf"^[ \t]*(?:{names})[ \t]*\({ARGUMENTS}\)(?=[ \t]*\r?\n\s*[\w}}])", re.M
        )
        for found in statement.finditer(source.code):
            if not source.code[: found.start()].rstrip(" \t\r\n").endswith("\\"):
                yield Replace(source, found.end(), found.end(), ";")


@dataclass(frozen=True)
class _TemplateConstructor(Rule):
    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        if not re.search("expected|template-id not allowed", error.message):
            return
        source = error.source
        start = r"\s*(?:(?:explicit|inline|constexpr|virtual|__\w+__)\s+)*~?"
        found = re.match(rf"{start}(\w+)(\s*<[\w\s,]+>)\s*\(", error.code)
        if not found:
            return
        offset = source.line_span(error.line)[0]
        # Deeper in the class, or outside it, the same words make a temporary object.
        for opening in re.finditer(rf"\b(?:class|struct)\s+{found[1]}\b[^;{{]*\{{", source.code):
            between = source.code[opening.end() : offset]
            is_inside = opening.end() <= offset < (source.closing(opening.end() - 1) or 0)
            if is_inside and sum(map(between.count, "({")) == sum(map(between.count, ")}")):
                yield Replace(source, offset + found.start(2), offset + found.end(2), "")


RULES: list[Rule] = [
    _NameTakenByStd(own_names.RULE.name, own_names.RULE.why),
    _MissingSemicolon("semicolon", "torch's assertion macros now need a semicolon after them."),
    _TemplateConstructor(
        "template_constructor", "C++20 allows no template arguments in a constructor's name."
    ),
    Rewrite(
        "exception_specification",
        "C++17 has no lists of exceptions. noexcept(false) lets the same ones through.",
        # After a condition, the same words throw.
        old=rf"\b(?:if|while|for)\s*\({ARGUMENTS}\)\s*throw\b"
        r"|(\)\s*(?:const\s*)?)throw\s*\([\w:,\s]*\w\s*\)",
        new=lambda found: r"\1noexcept(false)" if found[1] else r"\0",
        error="dynamic exception specification",
        on_its_line=True,
    ),
    Rewrite(
        "new_keyword",
        "C++20 has made keywords of `requires` and `concept`. The variables are renamed.",
        # A macro may make a string of its argument, such as a field's name in Python.
        old=r"\b[A-Z][A-Z_\d]+\((?:\s*\w+\s*,)*\s*(?:requires|concept)\s*[,)]"
        r"|\b(requires|concept)\b(?=\s*[-+*/=;,.)\[])",
        new=lambda found: r"own_\1" if found[1] else r"\0",
        error=r"before '(?:requires|concept)'|expected an identifier",
    ),
]
