"""Renames a project's function whose calls the standard library would take without an error."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.extensions.hook import standard
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.lookup import rivals, std_names
from gridkit.extensions.repairs.lookup.mentions import Mention
from gridkit.extensions.repairs.lookup.rivals import PREFIX, NameInUnit, Reader, Rivalry
from gridkit.extensions.repairs.rule import Action, Replace, Rule
from gridkit.extensions.repairs.source import Source, Tree

# A build that lists folders seldom compiles what lies in these. If it does, the hook tells.
_ASIDE = re.compile(r"(?:third|3rd)[_-]?party|extern(?:al)?|vendor|cutlass|tests?|examples?", re.I)
_ALSO_IN_TORCH = ("lerp", "clamp", "hypot", "gcd", "lcm", "size", "equal")


def _is_quoted_by_a_macro(use: Mention, files: list[Source]) -> bool:
    """A macro may make a string of its argument, such as the function's name in Python."""
    macro = re.search(r"(\w+)\s*\((?:[^()]*,)?\s*$", use.head)
    if use.arguments is not None or not macro or macro[1] == "TORCH_FN":
        return False
    return macro[1].isupper() or any(re.search(rf"define\s+{macro[1]}\(", s.code) for s in files)


def _has_c_linkage(own: Mention) -> bool:
    """Then ctypes or another library may know it by its name."""
    starts = [own.start, *(scope.start for scope in own.scope.outwards)]
    linkage = re.compile(r'extern\s*"C"[^;{}]*\{?$')
    return any(linkage.search(own.source.text, max(start - 200, 0), start) for start in starts)


def _passes_a_tensor(use: Mention) -> bool:
    words = [re.escape(each) for each in use.arguments or () if each.isidentifier()]
    declared = rf"\bTensor[\s&]+(?:{'|'.join(words)})\b"
    return bool(words and re.search(declared, use.source.code))


class Renaming:
    """Of the overloads that std's function competes with, and of their uses, in every unit."""

    def __init__(self, rivalry: Rivalry, units: list[list[Source]]) -> None:
        self._rivalry, self._function = rivalry, rivalry.function
        self._mentions: dict[Mention, None] = {}
        self._doubts: list[str] = []
        reader = Reader()
        for files in units:
            self._add(NameInUnit(self._function, files, reader), files)
        if not any(mention.has_body for mention in self._mentions):
            self._doubts.append("its body is not in the project")

    def _add(self, unit: NameInUnit, files: list[Source]) -> None:
        renamed = [own for own in unit.own if own.shares_a_count(self._function.counts)]
        kept = [own for own in unit.own if own not in renamed]
        homes = {None, "", *(name for own in renamed for name in own.scope.namespace)}
        uses = [
            use
            for use in unit.uses
            if use.qualifier in homes and any(use.shares_a_count(own.counts) for own in renamed)
        ]
        self._mentions |= dict.fromkeys([*renamed, *uses])
        if any(map(_has_c_linkage, renamed)):
            self._doubts.append('it is extern "C"')
        if len({own.spelling for own in renamed}) > 1:
            self._doubts.append(f"{PREFIX}{self._function.name} is taken too")
        may_be_torchs = self._function.name in _ALSO_IN_TORCH and not any(
            "Tensor" in parameter for own in renamed for parameter in own.arguments or ()
        )
        for use in uses:
            others = list(kept)
            if use.qualifier is None and any(scope.inherits for scope in use.scope.outwards):
                others += unit.members
            place = f"{use.source.path.name}:{use.line}"
            if use.arguments is None and not use.head.endswith("&"):
                others += [each for each in unit.variables if each.source is use.source]
            if any(use.shares_a_count(other.counts) for other in others):
                self._doubts.append(f"{place} may mean something else of that name")
            if may_be_torchs and _passes_a_tensor(use):
                self._doubts.append(f"{place} may mean torch's function")
            if _is_quoted_by_a_macro(use, files):
                self._doubts.append(f"a macro at {place} may export it by its name")

    @property
    def refusal(self) -> Finding | None:
        if not self._doubts:
            return None
        return self._rivalry.finding(f"gridkit cannot rename it, since {self._doubts[0]}.")

    def edits(self) -> Iterator[Action]:
        for mention in self._mentions:
            if mention.spelling == self._function.name:
                yield Replace(mention.source, mention.start, mention.start, PREFIX)


def _every_unit(tree: Tree) -> list[list[Source]]:
    tops = dict.fromkeys([*tree.units, *tree.built_units])
    return [tree.with_includes(top) for top in tops]


def _renaming(report: re.Match[str], tree: Tree) -> Renaming | None:
    """For a call at which the hook stopped the build. None if it lies outside the copy."""
    unit, use, own = (tree.at(Path(report[group])) for group in ("unit", "use", "own"))
    if not (unit and use and own):
        return None
    files = tree.with_includes(unit, use, own)
    found = rivals.find([files], [std_names.FUNCTIONS[report["name"]]])
    return Renaming(found[0], [*_every_unit(tree), files]) if found else None


def answer(log: str, tree: Tree) -> Iterator[Action]:
    for report in rivals.reported_in(log):
        if (renaming := _renaming(report, tree)) and not renaming.refusal:
            yield from renaming.edits()


def refusals(log: str, tree: Tree) -> Iterator[Finding]:
    for report in rivals.reported_in(log):
        renaming = _renaming(report, tree)
        fix = rivals.fix_for(report["name"])
        as_told = Finding.error(Code.SOURCE_OR_HEADERS, report["place"], report["message"], fix)
        yield _as_the_user_knows_it((renaming and renaming.refusal) or as_told, tree)


def _as_the_user_knows_it(finding: Finding, tree: Tree) -> Finding:
    """With paths from the project's folder, in place of those in the copy."""

    def shortened(text: str) -> str:
        path = rf"{re.escape(str(tree.root))}/[^:]+?(?=\)?:)"
        return re.sub(path, lambda found: os.path.relpath(found[0], tree.project), text)

    return replace(finding, subject=shortened(finding.subject), message=shortened(finding.message))


@dataclass(frozen=True)
class _OwnFunction(Rule):
    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        if not installed.torch_folder:
            return
        years = standard.years_of([tree.build_script], installed.torch_folder)
        units = [
            tree.with_includes(unit)
            for unit in tree.built_units
            if not any(map(_ASIDE.fullmatch, os.path.relpath(unit.path, tree.project).split("/")))
        ]
        for rivalry in rivals.find(units, std_names.added_between(*years)):
            renaming = Renaming(rivalry, _every_unit(tree))
            if not (refusal := renaming.refusal):
                yield from renaming.edits()
            # With torch's builder the hook refuses, as it knows which files are compiled.
            elif "cpp_extension" not in tree.build_script:
                raise FindingError(_as_the_user_knows_it(refusal, tree))


RULE = _OwnFunction(
    "name_taken_by_std",
    "The standard library now has a name that the project defines. The project's is renamed.",
)
