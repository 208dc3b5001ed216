"""Goes through one log, and keeps the first line of each rule and the first value of each fact."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from gridkit.diagnose.explain import context, reader, unknown
from gridkit.diagnose.explain.passage import Match, Passage
from gridkit.diagnose.explain.phrase import Phrase
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules import RULES


@dataclass(frozen=True)
class Hit:
    """A line that a rule matches, with the named groups of its pattern."""

    number: int
    line: str
    groups: dict[str, str]
    is_warning: bool
    place: tuple[str, ...]  # The file in an archive, or the notebook's cell.

    @property
    def where(self) -> str:
        return ", ".join([*self.place, f"line {self.number}"])


class _Search:
    """Looks for phrases in one piece. Logs repeat themselves, so equal passages are read once."""

    def __init__(self, piece: reader.Piece) -> None:
        self._piece = piece
        self._passages: dict[bytes, list[tuple[int, Passage]]] = {}

    def matches(self, phrase: Phrase) -> Iterator[tuple[int, Match]]:
        """With the number of each one's line."""
        if not all(map(self._piece.may_hold, phrase.keywords)):
            return
        for row, passage in self._passages_with(phrase.keywords[0]):
            if found := passage.find(phrase):
                yield self._piece.line_number(row), found

    def _passages_with(self, keyword: bytes) -> list[tuple[int, Passage]]:
        if keyword not in self._passages:
            first_rows: dict[tuple[bytes, ...], int] = {}
            for row in self._piece.rows_with(keyword):
                first_rows.setdefault(tuple(self._piece.rows[row - 1 : row + 2]), row)
            self._passages[keyword] = [(row, Passage(*rows)) for rows, row in first_rows.items()]
        return self._passages[keyword]


@dataclass
class Scan:
    place: tuple[str, ...]
    hits: dict[Rule, Hit] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    last_success: int = 0  # The number of the last line that says a build succeeded.

    def read(self, blocks: Iterable[bytes]) -> None:
        for piece in reader.pieces(blocks):
            search = _Search(piece)
            for rule in (*RULES, unknown.REAL, unknown.REPEATED):
                if rule not in self.hits:
                    self._match(rule, search)
            self._read_facts(search)

    def _match(self, rule: Rule, search: _Search) -> None:
        in_warnings = rule.in_warnings != InWarnings.IGNORED or rule.says == Says.HINT
        firsts = []
        for phrase in rule.phrases:
            for number, found in search.matches(phrase):
                if (in_warnings or not found.is_warning) and rule.accept(found.groups):
                    firsts.append(
                        Hit(number, found.line, found.groups, found.is_warning, self.place)
                    )
                    break
        if firsts:
            self.hits[rule] = min(firsts, key=lambda hit: hit.number)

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
            for number, _ in search.matches(phrase):
                self.last_success = max(self.last_success, number)
