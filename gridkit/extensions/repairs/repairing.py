"""Applies the rules to a private copy, and keeps the record."""

import difflib
import os
import re
from pathlib import Path

from gridkit.base.findings import Finding
from gridkit.extensions.install import sources
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.repairs import (
    aten,
    cuda,
    includes,
    language,
    libraries,
    moved,
    obstacles,
    overlay,
    own_names,
    patch,
    thc,
)
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.log import errors
from gridkit.extensions.repairs.rule import Action, Include, Replace, Rule, StandIn
from gridkit.extensions.repairs.source import ENCODING, Source, Tree

# An error goes to the first rule that has something new for it.
RULES = [
    *moved.RULES,
    *aten.RULES,
    *thc.RULES,
    *cuda.RULES,
    own_names.RULE,
    *language.RULES,
    *includes.RULES,
]


class SourceRepairs:
    """`overlay` is a folder on the include path of every compile, after the project's own."""

    def __init__(self, project: Path, overlay: Path, installed: Installed) -> None:
        self._project, self._overlay = project.absolute(), overlay
        self._root = sources.root_of(self._project)
        self._installed = installed
        self._originals: dict[Path, str] = {}  # Of the files in the patch.
        self._successors: dict[str, str] = {}
        self._included: set[tuple[Path, str]] = set()
        self._links: set[Path] = set()

    def before_compiling(self) -> list[Repair]:
        """Applies what is certain to be needed. Raises FindingError if that cannot be done."""
        repairs = []
        tree = self._tree()
        for rule in RULES:
            actions = filter(self._is_new, rule.foresee(tree, self._installed))
            if applied := self._apply(dict.fromkeys(actions, rule)):
                repairs += applied
                tree = self._tree()  # The next rule may edit the same lines.
        return _merged(repairs)

    def after_failure(self, log: str) -> list[Repair]:
        """Applies what the errors call for. Returns nothing if another attempt is pointless."""
        tree = self._tree()
        planned: dict[Action, Rule] = dict.fromkeys(own_names.answer(log, tree), own_names.RULE)
        found = errors(log, tree)
        for error in found:
            for rule in RULES:
                if actions := list(filter(self._is_new, rule.answer(error, tree, self._installed))):
                    planned |= dict.fromkeys(actions, rule)
                    break
        supplied = libraries.supply(found, self._overlay, self._project)
        return _merged([*self._apply(planned), *supplied])

    def obstacles(self, log: str) -> list[Finding]:
        """What the errors show that only the author can mend."""
        tree = self._tree()
        refusals = own_names.refusals(log, tree)
        return [*refusals, *obstacles.findings(errors(log, tree), self._project)]

    def patch(self) -> bytes:
        """The edits and the compatibility headers, as a unified diff. Empty without repairs."""
        added = {header for _, header in self._included}
        # A patch cannot change a file through a link.
        files = {
            path: text
            for path, text in self._originals.items()
            if not any(map(path.is_relative_to, self._links))
        }
        return patch.render(self._project, files, self._successors, added)

    def in_the_original(self, log: str, original: Path) -> str:
        """The log, with its places in the copy changed to those in the project `original`."""

        def moved(found: re.Match[str]) -> str:
            path = Path(os.path.normpath(found["path"]))
            shown = os.path.normpath(original / os.path.relpath(path, self._project))
            return f"{shown}{found['opening']}{self._line_before_edits(path, int(found['line']))}"

        place = rf"(?P<path>{re.escape(str(self._root))}/[^:\n]*?)(?P<opening>[:(])(?P<line>\d+)"
        return re.sub(rf"^[ \t]*{place}(?=\S* (?:fatal )?error)", moved, log, flags=re.M)

    def _line_before_edits(self, path: Path, number: int) -> int:
        if path not in self._originals:
            return number
        before, now = self._originals[path], path.read_bytes().decode(ENCODING)
        matcher = difflib.SequenceMatcher(None, before.split("\n"), now.split("\n"))
        for _, old_start, _, new_start, new_end in matcher.get_opcodes():
            if new_start < number <= new_end:
                return old_start + number - new_start
        return number

    def _tree(self) -> Tree:
        return Tree(self._project, self._root)

    def _is_new(self, action: Action) -> bool:
        source = action.source
        if isinstance(action, Replace):
            return source.text[action.start : action.end] != action.text
        if isinstance(action, StandIn):
            return action.header not in self._successors
        # One that comes with a stand-in needs no edit, unless the file uses it earlier.
        stood_in = {self._successors.get(found[2]) for found in source.includes(only_live=True)}
        is_there = (source.path, action.header) in self._included
        return not is_there and action.header not in stood_in

    def _apply(self, planned: dict[Action, Rule]) -> list[Repair]:
        edits: dict[Source, list[Replace]] = {}
        repairs = []
        for action, rule in planned.items():
            source = action.source
            self._remember(source)
            if isinstance(action, StandIn):
                self._successors[action.header] = action.successor
                text = overlay.stand_in(action.header, action.successor)
                overlay.write(self._overlay, {action.header: text})
                overlay.write(self._overlay, overlay.our_headers([action.successor]))
            else:
                edit = self._include(action) if isinstance(action, Include) else action
                edits.setdefault(source, []).append(edit)
            name = os.path.relpath(source.path, self._project)
            repairs.append(Repair(rule.name, rule.why, (name,), not isinstance(action, StandIn)))
        for source, replacements in edits.items():
            text = _replaced(source.text, replacements)
            sources.own(source.path, self._root).write_bytes(text.encode(ENCODING))
        return repairs

    def _remember(self, source: Source) -> None:
        self._originals.setdefault(source.path, source.text)
        for path in (source.path, *source.path.parents):
            if path.is_symlink() and self._project in path.parents:
                self._links.add(path)

    def _include(self, action: Include) -> Replace:
        source, place = action.source, action.source.place_for_include()
        self._included.add((source.path, action.header))
        overlay.write(self._overlay, overlay.our_headers([action.header]))
        return Replace(source, place, place, f"#include <{action.header}>{source.newline}")


def _replaced(text: str, replacements: list[Replace]) -> str:
    """One that overlaps another is left for the next attempt."""
    parts, done = [], 0
    for edit in sorted(replacements, key=lambda edit: (edit.start, edit.end)):
        if edit.start >= done:
            parts += [text[done : edit.start], edit.text]
            done = edit.end
    return "".join([*parts, text[done:]])


def _merged(repairs: list[Repair]) -> list[Repair]:
    merged: dict[tuple[str, str], Repair] = {}
    for repair in repairs:
        earlier = merged.get((repair.name, repair.why), repair)
        files = tuple(sorted({*earlier.files, *repair.files}))
        edited = earlier.edited or repair.edited
        merged[repair.name, repair.why] = Repair(repair.name, repair.why, files, edited)
    return list(merged.values())
