"""A row of a log with its neighbours, which a terminal may have wrapped off it."""

import functools
import re
from dataclasses import dataclass
from enum import Enum, auto

from gridkit.diagnose.explain.noise import NOISE
from gridkit.diagnose.explain.phrase import Phrase

_PREFIX = re.compile(
    r"""(?: [\s>\ufffd]+                                     # indentation and quoting
      | \[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?:?  # times
      | \[(?:rank|default)\ ?\d+\]:? | \[\d+,\d+\]<std\w+>: | \d+:\s  # torchrun, mpirun, srun
      | \#\d+\ \d+\.\d+\s | \d+\.\d+\s                       # docker build
      | \(\w+\ pid=\d+\)                                     # Ray, and servers' workers
      | ERROR\ \d\d-\d\d\ [\d:]{8}\ \[\S+:\d+\]              # vLLM
      | E\d{4}\ [\d:.]+\ +\d+\ \S+:\d+\](?:\ \[\d+/\d+\])?     # torch's logger
      | E\ {3}                                               # pytest
    )*""",
    re.VERBOSE,
)
# Compilers and tracebacks quote source code, which may hold the text of any error.
_QUOTED_SOURCE = re.compile(
    r"""(?: (?:-+>|\u2771)?\s*\d+\s+ )?                      # a notebook's number of the line
        (?: (?:raise|assert|except|return|throw)\b | (?:print|warnings\.warn|logger\.\w+)\( )
      | \d+\s*\| | // | (?:[^:"]|::)*"(?!\w*Error:)[^"]*"\)*[;,]$ | f?"(?!\w*Error:)[^"]*"\)*$""",
    re.VERBOSE,
)
_WARNING = re.compile(r"(?i:warning\b(?![/.\\])|\bwarn\b|\bnote:|\bremark\b)|\bW \S+:\d+\] ")
_FELL_BACK = re.compile(
    r"""\bfalling\ back\b | (?<!and\ )\bfalls?[\s-]?back\ to\b | \busing\ [\w\s]{1,40}\ instead\b
      | \bcontinuing\ without\b | ^Could\ not\ load\ the\ custom\ kernel""",
    re.VERBOSE | re.IGNORECASE,
)
# How a program starts to tell of an error that it caught. The last is torch's logger.
_CAUGHT = re.compile(r"Failed to (?:load|import)\b|W\d{4} \d\d:")
_TELLS_OF_ERROR = re.compile(r"(?:\[[^]]*\] *)*error\b", re.IGNORECASE)
_RAISED = re.compile(r"[\w.]*(?:Error|Exception): |(?:\S+ ?: )?(?:fatal )?error(?: C\d+)?: ")
_NEW_MESSAGE = re.compile(
    r"""[\w.]*(?:Error|Exception|Warning): | (?:error|ERROR|WARNING|FAILED|ninja|collect2):
      | File\ " | Traceback | \[\d+/\d+\] | (?:/|[A-Z]:\\)\S*(?::\d+|\(\d+\)|/ld): | $""",
    re.VERBOSE,
)


def _clean(row: bytes) -> str:
    """The text without what launchers and loggers put before it."""
    return _PREFIX.sub("", row.decode(errors="replace"), count=1).rstrip()


class Tone(Enum):
    """How the program took what it printed."""

    FAILURE = auto()
    RECOVERED = auto()  # It tells of an error, and went on.
    WARNING = auto()
    FELL_BACK = auto()  # It took another way, as it was written to.


def _tone(line: str, up_to_match: str) -> Tone:
    if _FELL_BACK.search(line) and not _RAISED.match(line):
        return Tone.RECOVERED if _TELLS_OF_ERROR.match(line) else Tone.FELL_BACK
    # What follows the word is only a warning, unless nvcc's own message ran into its line.
    if _WARNING.search(up_to_match) and "nvcc fatal" not in line:
        return Tone.WARNING
    return Tone.RECOVERED if _CAUGHT.match(line) else Tone.FAILURE


@dataclass(frozen=True)
class Match:
    line: str
    groups: dict[str, str]
    tone: Tone
    is_harmless: bool  # Quoted source code, or known noise.


class Passage:
    def __init__(self, before: bytes, row: bytes, after: bytes) -> None:
        self._before, self._after = before, after
        self._line = _clean(row)

    def find(self, phrase: Phrase) -> Match | None:
        """The phrase in this row, or broken between it and a neighbour."""
        line, found = self._line, phrase.search(self._line)
        if not found:
            line, found = self._find_wrapped(phrase)
        if not found:
            return None
        groups = {name: value for name, value in found.groupdict().items() if value is not None}
        return Match(line, groups, _tone(line, found.string[: found.end()]), self._is_harmless)

    def _find_wrapped(self, phrase: Phrase) -> tuple[str, re.Match[str] | None]:
        """The rows that the match touches, as one line, and the match."""
        before, after = self._wrapped_off
        start, end = len(before), len(before) + len(self._line)
        # A break within a word took no space away, and phrases need none between words.
        found = phrase.search(before + self._line + after) if before or after else None
        if not found or found.end() <= start or found.start() >= end:
            return "", None
        before = before if found.start() < start else ""
        after = after if found.end() > end else ""
        return f"{before} {self._line} {after}".strip(), found

    @functools.cached_property
    def _wrapped_off(self) -> tuple[str, str]:
        """What may be the start and the end of this row's message."""
        before, after = _clean(self._before), _clean(self._after)
        return (
            "" if _NEW_MESSAGE.match(self._line) else before,
            "" if _NEW_MESSAGE.match(after) else after,
        )

    @functools.cached_property
    def _is_harmless(self) -> bool:
        if _QUOTED_SOURCE.match(self._line):
            return True
        return any(phrase.search(self._line) for noise in NOISE for phrase in noise.phrases)
