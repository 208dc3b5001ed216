"""What `check_op` returns."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "unsupported", "skipped"]


@dataclass(frozen=True)
class Result:
    """One trial. `detail` is the worst element, the refusal, or the reason for skipping."""

    check: str
    case: str
    status: Status
    detail: str = ""
    reproduce: str = ""


@dataclass(frozen=True)
class Report:
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("check", "case", "result", "")]
        rows += [
            (r.check, r.case, r.status.replace("failed", "FAILED"), r.detail) for r in self.results
        ]
        widths = [max(len(row[column]) for row in rows) + 2 for column in range(3)]
        lines = ["".join(map(str.ljust, row, [*widths, 0])).rstrip() for row in rows]
        again = dict.fromkeys(f"To reproduce: {failure.reproduce}" for failure in self.failures)
        return "\n".join([*lines, *again])

    __repr__ = __str__
