"""The form of a rule."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gridkit.errors import Code

# The groups of a rule's pattern, and the facts of context.py that the log states.
Values = Mapping[str, str]


@dataclass(frozen=True)
class Cause:
    """`message` and `fix` are format strings. `{name!q}` quotes a value for a shell."""

    code: Code
    message: str
    fix: str
    shows: tuple[str, ...] = ()  # The facts that bear on it.
    weight: Callable[[Values], int] = lambda values: 0  # Above 0: confirmed. Below: unlikely.
    # What gridkit's commands do about it. It is apart from `fix`, as they report without it.
    cure: str = ""
    curable: Callable[[Values], bool] = lambda values: True


@dataclass(frozen=True)
class Rule:
    keywords: tuple[str, ...]  # In lower case. Only lines with one are given to the pattern.
    pattern: re.Pattern[str]
    causes: tuple[Cause, ...]
    # Both can reject a match: `accept` by its groups, `applies` by the whole log's facts too.
    accept: Callable[[Values], bool] = lambda values: True
    applies: Callable[[Values], bool] = lambda values: True
    # Further values for the message and the fix, each computed from the others.
    derive: Mapping[str, Callable[[Values], str]] = field(default_factory=dict)
    in_warnings: bool = False  # Whether a warning that says this counts.
    fallback: bool = False  # Does not count after an error that it may follow from.


def rule(keywords: str, pattern: str, *causes: Cause, **options: object) -> Rule:
    """`keywords` are separated by `|`."""
    compiled = re.compile(pattern, re.IGNORECASE | re.ASCII)
    return Rule(tuple(keywords.split("|")), compiled, causes, **options)  # type: ignore[arg-type]
