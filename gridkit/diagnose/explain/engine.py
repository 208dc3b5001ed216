"""Applies the rules to a log."""

import re
import shlex
import string
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import IO, Any

from gridkit.diagnose.explain import build_rules, context, reader, run_rules
from gridkit.diagnose.explain.reader import Piece
from gridkit.diagnose.explain.rule import Cause, Rule, Values
from gridkit.errors import Finding, Severity

# Of several rules that match one line, the first counts.
RULES = sorted((*build_rules.RULES, *run_rules.RULES), key=lambda rule: rule.fallback)

# Compilers and tracebacks quote source code, which may hold the text of any error.
_QUOTED_SOURCE = re.compile(
    r"""\d+\s*\| | (?:raise|assert|except|return|throw)\b | print\( | //
      | (?:[^:"]|::)*"(?!\w*Error:).*"\)*[;,]$""",
    re.VERBOSE,
)
_BREAK_BUILDS = ("host_toolchain", "source_or_headers", "build_process", "torch_abi")
_WARNING = re.compile(r"(?i:warning\b(?![/.])|\bwarn\b|\bnote:|\bremark\b)|\bW \S+:\d+\] ")


@dataclass(frozen=True)
class Hit:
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


def _groups(rule: Rule, raw: str) -> tuple[str, dict[str, str]] | None:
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

    hits: dict[int, Hit] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)

    def read(self, piece: Piece) -> None:
        for keyword, numbers in _BY_KEYWORD.items():
            self._match(piece, keyword, numbers)
        stated: list[tuple[int, str, str]] = []
        for fact in (fact for fact in context.FACTS if fact.name not in self.facts):
            matches = (
                (at, fact.pattern.search(line)) for at, line in piece.lines_with(fact.keyword)
            )
            stated += islice(((at, fact.name, match[1]) for at, match in matches if match), 1)
        for _, name, value in sorted(stated):
            self.facts.setdefault(name, value)

    def _match(self, piece: Piece, keyword: bytes, numbers: list[int]) -> None:
        def is_open(number: int) -> bool:
            return number not in self.hits or self.hits[number].number >= piece.first_line

        waiting = list(filter(is_open, numbers))
        for at, raw in piece.lines_with(keyword) if waiting else ():
            for number in list(waiting):
                if found := _groups(RULES[number], raw):
                    hit = Hit(piece.line_number(at), *found)
                    if number not in self.hits or hit.number < self.hits[number].number:
                        self.hits[number] = hit
                    waiting.remove(number)
            if not waiting:
                return


def _index() -> dict[bytes, list[int]]:
    index: dict[bytes, list[int]] = {}
    for number, rule in enumerate(RULES):
        for keyword in rule.keywords:
            index.setdefault(keyword.encode(), []).append(number)
    return index


_BY_KEYWORD = _index()


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return shlex.quote(value) if conversion == "q" else super().convert_field(value, conversion)


def _finding(cause: Cause, severity: Severity, hit: Hit, values: Values) -> Finding:
    message, fix = (_Formatter().vformat(text, (), values) for text in (cause.message, cause.fix))
    if shown := [
        f"{context.LABELS[name]} {values[name]}" for name in cause.shows if name in values
    ]:
        message += f" The log shows {', '.join(shown)}."
    return Finding(cause.code, severity, f"line {hit.number}", message, fix)


def _findings(scan: _Scan) -> Iterator[tuple[Finding, Hit]]:
    """The earliest error is the likeliest cause of those that follow."""
    explained: dict[int, str] = {}
    for number, hit in sorted(scan.hits.items(), key=lambda item: (item[1].number, item[0])):
        rule, values = RULES[number], scan.facts | hit.groups
        follows = rule.fallback and any(code in _BREAK_BUILDS for code in explained.values())
        if hit.number in explained or follows or not rule.applies(values):
            continue
        explained[hit.number] = rule.causes[0].code
        values |= {name: derive(values) for name, derive in rule.derive.items()}
        weights = [(cause.weight(values), cause) for cause in rule.causes]
        for weight, cause in sorted(weights, key=lambda pair: -pair[0]):
            yield _finding(cause, Severity.NOTE if weight < 0 else Severity.ERROR, hit, values), hit


def explain(stream: IO[bytes]) -> Explanation:
    scan = _Scan()
    for piece in reader.pieces(stream):
        scan.read(piece)
    versions = {name: scan.facts[name] for name in context.LABELS if name in scan.facts}
    return Explanation(list(_findings(scan)), versions)
