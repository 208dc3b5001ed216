"""Goes through one log, and keeps the first line of each rule and the first value of each fact."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gridkit.diagnose.explain import context, reader, rules, unknown
from gridkit.diagnose.explain.passage import Match, Passage, Tone
from gridkit.diagnose.explain.phrase import Phrase
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules.sources import FIRST_COMPILE_ERROR


@dataclass(frozen=True)
class Hit:
    """A line that a rule matches, with the named groups of its pattern."""

    number: int
    line: str
    groups: dict[str, str]
    tone: Tone
    place: tuple[str, ...]  # The file in an archive, or the notebook's cell.

    @property
    def was_caught(self) -> bool:
        return self.tone != Tone.FAILURE

    @property
    def where(self) -> str:
        return ", ".join([*self.place, f"line {self.number}"])


class _Search:
    """Looks for phrases in one piece, with as few calls of a regular expression as it can."""

    def __init__(self, piece: reader.Piece) -> None:
        self._piece = piece
        self._count = functools.cache(piece.count)
        self._rows_with = functools.cache(piece.distinct_rows_with)
        self._passage = functools.cache(lambda row: Passage(*piece.rows[row - 1 : row + 2]))

    def matches(self, phrase: Phrase) -> Iterator[tuple[int, Match]]:
        """With the number of each one's line."""
        if not all(map(self._piece.may_hold, phrase.keywords)):
            return
        has_several = len(phrase.keywords) > 1
        rarest, *others = sorted(phrase.keywords, key=self._count if has_several else None)
        rows = self._rows_with(rarest)
        for keyword in others:
            rows = [(row, around) for row, around in rows if keyword in around]
        for row, _ in rows:
            if found := self._passage(row).find(phrase):
                yield self._piece.line_number(row), found


def _counts(rule: Rule, found: Match) -> bool:
    if found.is_harmless or not rule.accept(found.groups):
        return False
    if found.tone == Tone.FAILURE or rule.in_warnings != InWarnings.IGNORED:
        return True
    if rule.says == Says.HINT:
        return found.tone != Tone.FELL_BACK
    if found.tone == Tone.RECOVERED:
        return rule.says != Says.GUESS and bool(rule.causes)
    # It may explain a later failure.
    return rule in rules.RUNNING and rule.says == Says.CAUSE and not rule.fallback


def _tone(rule: Rule, found: Match) -> Tone:
    if rule.in_warnings == InWarnings.ERROR or rule.says == Says.HINT:
        return Tone.FAILURE
    if rule.in_warnings == InWarnings.IGNORED:
        return found.tone
    is_failure = found.tone == Tone.FAILURE and rule.in_warnings != InWarnings.ALWAYS
    return Tone.FAILURE if is_failure else Tone.RECOVERED


@dataclass
class Scan:
    place: tuple[str, ...]
    hits: dict[Rule, Hit] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    last_success: int = 0  # The number of the last line that says a build succeeded.
    has_text: bool = False

    def read(self, blocks: Iterable[bytes]) -> None:
        ending = None
        for piece in reader.pieces(blocks):
            self.has_text = self.has_text or any(map(bytes.strip, piece.rows))
            search = _Search(piece)
            self._read_facts(search)
            for rule in (unknown.REAL, unknown.REPEATED):
                if rule not in self.hits:
                    self._match(rule, search)
            for rule in self._open_rules():
                self._match(rule, search)
            ending = piece.ending() or ending
        if ending:
            for rule in rules.RULES:
                if rule.ends_log:
                    self._match(rule, _Search(ending))

    def _open_rules(self) -> list[Rule]:
        # A guess has common words for keywords, and is only about a line that is an error.
        has_error = unknown.REAL in self.hits
        wanted = [rule for rule in rules.RULES if has_error or rule.says != Says.GUESS]
        compile_error = self.hits.get(FIRST_COMPILE_ERROR)
        if compile_error and compile_error.number > self.last_success:
            # A flood of errors follows the first, and only a cause of its own would count there.
            wanted = [rule for rule in rules.RULES if rule.says == Says.CAUSE and not rule.fallback]
        return [rule for rule in wanted if not rule.ends_log and not self._is_settled(rule)]

    def _is_settled(self, rule: Rule) -> bool:
        """What a program caught once may stop it later."""
        return rule in self.hits and not self.hits[rule].was_caught

    def _match(self, rule: Rule, search: _Search) -> None:
        hits = [self.hits[rule]] if rule in self.hits else []
        for phrase in rule.phrases:
            for number, found in search.matches(phrase):
                if _counts(rule, found):
                    hits.append(
                        Hit(number, found.line, found.groups, _tone(rule, found), self.place)
                    )
                    if not hits[-1].was_caught:
                        break
        if hits:
            self.hits[rule] = min(hits, key=lambda hit: (hit.was_caught, hit.number))

    def _read_facts(self, search: _Search) -> None:
        stated = []
        for fact in context.FACTS:
            if fact.name not in self.facts:
                for number, found in islice(search.matches(fact.phrase), 1):
                    stated.append((number, fact.name, found.groups.get("value", "yes")))
        # Several patterns may give one fact, and the earliest line counts.
        for _, name, value in sorted(stated):
            self.facts.setdefault(name, value)
        for phrase in context.SUCCESSES:
            for number, found in search.matches(phrase):
                if not found.is_harmless:
                    self.last_success = max(self.last_success, number)
