"""The form of a rule."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.phrase import Phrase


class Says(IntEnum):
    """How much a message says about the cause. Findings come in this order."""

    CAUSE = 0
    # A warning that explains a failure, and is harmless without one.
    HINT = 1
    # What many causes end in, such as a missing module. It counts where the log shows no cause.
    SYMPTOM = 2
    # An exception of which only the subject is known. It counts where nothing else does.
    GUESS = 3


class InWarnings(Enum):
    """What it means if the message comes as a warning."""

    # It counts only if the program then fails for lack of a compiled part.
    IGNORED = auto()
    ERROR = auto()
    # The program caught the failure and went on. It is an error only if that led to another.
    CAUGHT = auto()
    # The same, for a later line of a warning, which does not say that it is one.
    ALWAYS = auto()


@dataclass(frozen=True, eq=False)
class Rule:
    patterns: Sequence[str]  # Any of them may match. See `Phrase`.
    causes: Sequence[Cause]
    # Text as the programs print it. A pair adds words that the finding must have.
    examples: Sequence[str | tuple[str, str]]
    harmless: Sequence[str] = ()  # Similar text, which must give no finding.
    says: Says = Says.CAUSE
    # Both can reject a match: `accept` by its groups, `applies` by the whole log's facts too.
    accept: Callable[[Values], bool] = lambda values: True
    applies: Callable[[Values], bool] = lambda values: True
    # Further values for the message and the fix, each computed from the others.
    derive: Mapping[str, Callable[[Values], str]] = field(default_factory=dict)
    in_warnings: InWarnings = InWarnings.IGNORED
    fallback: bool = False  # Does not count after an error that it may follow from.
    ends_log: bool = False  # Counts only in the last line, as where a program hangs.

    @functools.cached_property
    def phrases(self) -> list[Phrase]:
        return [Phrase(pattern) for pattern in self.patterns]
