"""Applies the rules to a log."""

import re
import shlex
import string
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import IO, Any

from gridkit.diagnose.explain import build_rules, context, reader, run_rules
from gridkit.diagnose.explain.reader import Piece
from gridkit.diagnose.explain.rule import Cause, Rule, Values
from gridkit.errors import Code, Finding, Severity

# Of several rules that match one line, the first counts.
RULES = sorted((*build_rules.RULES, *run_rules.RULES), key=lambda rule: rule.fallback)

# Compilers and tracebacks quote source code, which may hold the text of any error.
_QUOTED_SOURCE = re.compile(
    r"""\d+\s*\| | (?:raise|assert|except|return|throw)\b | print\( | //
      | (?:[^:"]|::)*"(?!\w*Error:).*"\)*[;,]$""",
    re.VERBOSE,
)
_BREAK_BUILDS = {Code.HOST_TOOLCHAIN, Code.SOURCE_OR_HEADERS, Code.BUILD_PROCESS, Code.TORCH_ABI}
_WARNING = re.compile(r"(?i:warning\b(?![/.])|\bwarn\b|\bnote:|\bremark\b)|\bW \S+:\d+\] ")


@dataclass(frozen=True)
class Hit:
    """A line that a rule matches, with the named groups of its pattern."""

    number: int
    line: str
    groups: dict[str, str]


@dataclass(frozen=True)
class Explanation:
    findings: list[tuple[Finding, Hit]]
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "versions": self.versions,
            "findings": [
                asdict(f) | {"line": hit.line, "line_number": hit.number}
                for f, hit in self.findings
            ],
        }


def _match_line(rule: Rule, raw: str) -> tuple[str, dict[str, str]] | None:
    """The cleaned line and the pattern's groups, if the rule matches."""
    warning = None if rule.in_warnings else _WARNING.search(raw)
    # What follows the word "warning" is only a warning. Most lines of a long log end here.
    if warning and not rule.pattern.search(raw, 0, warning.start()):
        return None
    line = reader.clean(raw)
    match = rule.pattern.search(line)
    if not match or _QUOTED_SOURCE.match(line):
        return None
    groups = {name: value for name, value in match.groupdict().items() if value is not None}
    return (line, groups) if rule.accept(groups) else None


@dataclass
class _Scan:
    """Keeps the first line of each rule and the first value of each fact, so memory is bounded."""

    hits: dict[int, Hit] = field(default_factory=dict)  # By the rule's index in RULES.
    facts: dict[str, str] = field(default_factory=dict)

    def read(self, piece: Piece) -> None:
        for keyword, indices in _BY_KEYWORD.items():
            self._match_rules(piece, keyword, indices)
        self._read_facts(piece)

    def _read_facts(self, piece: Piece) -> None:
        stated = []
        for fact in context.FACTS:
            if fact.name in self.facts:
                continue
            for at, line in piece.lines_with(fact.keyword):
                if match := fact.pattern.search(line):
                    stated.append((at, fact.name, match[1]))
                    break
        # Several patterns may give one fact, and the earliest line counts.
        for _, name, value in sorted(stated):
            self.facts.setdefault(name, value)

    def _is_settled(self, index: int, piece: Piece) -> bool:
        """Within one piece, another keyword of the rule may still find an earlier line."""
        return index in self.hits and self.hits[index].number < piece.first_line

    def _match_rules(self, piece: Piece, keyword: bytes, indices: list[int]) -> None:
        waiting = [index for index in indices if not self._is_settled(index, piece)]
        if not waiting:
            return
        for at, raw in piece.lines_with(keyword):
            for index in list(waiting):
                if found := _match_line(RULES[index], raw):
                    line, groups = found
                    self._keep_earliest(index, Hit(piece.line_number(at), line, groups))
                    waiting.remove(index)
            if not waiting:
                return

    def _keep_earliest(self, index: int, hit: Hit) -> None:
        if index not in self.hits or hit.number < self.hits[index].number:
            self.hits[index] = hit


def _rules_by_keyword() -> dict[bytes, list[int]]:
    indices: dict[bytes, list[int]] = {}
    for index, rule in enumerate(RULES):
        for keyword in rule.keywords:
            indices.setdefault(keyword.encode(), []).append(index)
    return indices


_BY_KEYWORD = _rules_by_keyword()


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return shlex.quote(value) if conversion == "q" else super().convert_field(value, conversion)


def _finding(cause: Cause, severity: Severity, hit: Hit, values: Values, cures: bool) -> Finding:
    message = _Formatter().vformat(cause.message, (), values)
    fix = _Formatter().vformat(cause.fix, (), values)
    if cures and cause.cure and cause.curable(values):
        fix = f"{cause.cure} By hand: {fix}"
    shown = [f"{context.LABELS[name]} {values[name]}" for name in cause.shows if name in values]
    if shown:
        message += f" The log shows {', '.join(shown)}."
    return Finding(cause.code, severity, f"line {hit.number}", message, fix)


def _findings(scan: _Scan, cures: bool) -> Iterator[tuple[Finding, Hit]]:
    """The earliest error is the likeliest cause of those that follow."""
    explained: dict[int, Code] = {}  # By line number.
    in_order = sorted(scan.hits, key=lambda index: (scan.hits[index].number, index))
    for index in in_order:
        rule, hit = RULES[index], scan.hits[index]
        values = scan.facts | hit.groups
        build_is_broken = not _BREAK_BUILDS.isdisjoint(explained.values())
        if hit.number in explained or (rule.fallback and build_is_broken):
            continue
        if not rule.applies(values):
            continue
        explained[hit.number] = rule.causes[0].code
        values |= {name: derive(values) for name, derive in rule.derive.items()}
        weights = {cause: cause.weight(values) for cause in rule.causes}
        for cause in sorted(rule.causes, key=lambda cause: weights[cause], reverse=True):
            severity = Severity.NOTE if weights[cause] < 0 else Severity.ERROR
            yield _finding(cause, severity, hit, values, cures), hit


def explain(stream: IO[bytes], cures: bool = False) -> Explanation:
    """With `cures`, fixes name `gridkit install`. In its own report, that would be a circle."""
    scan = _Scan()
    for piece in reader.pieces(stream):
        scan.read(piece)
    versions = {name: scan.facts[name] for name in context.LABELS if name in scan.facts}
    return Explanation(list(_findings(scan, cures)), versions)
