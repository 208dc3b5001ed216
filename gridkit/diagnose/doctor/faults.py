"""Turns what is wrong with each binary of a package into one finding for each cause."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gridkit.base.findings import Finding
from gridkit.diagnose.doctor.search import Candidate

_MOST_LISTED = 5


@dataclass(frozen=True)
class Fault:
    """A finding about one binary. Those with the same code, severity and cause become one."""

    source: Candidate
    finding: Finding
    cause: str = ""
    libraries: tuple[str, ...] = ()  # Those that it needs and does not find.


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > _MOST_LISTED:
        distinct[_MOST_LISTED - 1 :] = [f"{len(distinct) - _MOST_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def as_one(faults: Sequence[Fault]) -> Finding:
    """The first speaks for all."""
    first = faults[0]
    others = [fault.source.path.name for fault in faults if fault.source != first.source]
    if not others:
        return first.finding
    message = f"{first.source.path.name}: {first.finding.message} Likewise {listed(others)}"
    needed = [name for fault in faults for name in fault.libraries if name not in first.libraries]
    message += f", for lack of {listed(needed)}." if needed else "."
    return replace(first.finding, subject=first.source.owner, message=message)


def merge(faults: Iterable[Fault]) -> Iterator[Finding]:
    causes: dict[object, list[Fault]] = {}
    for fault in faults:
        finding = fault.finding
        # One about something else, such as torch as a whole, is complete as it is.
        is_of_binary = finding.subject == fault.source.shown
        key = (finding.code, finding.severity, fault.cause) if is_of_binary else finding
        causes.setdefault(key, []).append(fault)
    for cause, alike in causes.items():
        yield cause if isinstance(cause, Finding) else as_one(alike)
