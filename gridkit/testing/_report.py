"""What `check_op` returns."""

from dataclasses import dataclass

from gridkit.base.findings import Word


class Status(Word):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    SKIPPED = "skipped"

    def __repr__(self) -> str:
        return repr(self.value)  # Users compare it with a string, so it shows as one.


@dataclass(frozen=True)
class Result:
    """One trial of `check_op`.

    Attributes:
        check: The check's name, such as "layout".
        case: What was tried.
        status: "passed", "failed", "skipped", or "unsupported" where the operator refused the input
            with a clear error, or its results require no gradient.
        detail: The worst element, the refusal, or the reason for skipping.
        reproduce: For a failure, the call that runs its check again.

    Examples:
        >>> report = gridkit.testing.check_op(torch.sin, (torch.randn(3),), checks="repeat")
        >>> report.results[0].check, report.results[0].status
        ('repeat', 'passed')
    """

    check: str
    case: str
    status: Status
    detail: str = ""
    reproduce: str = ""


@dataclass(frozen=True)
class Report:
    """What `check_op` found. It prints as a table, and is true if it is `ok`.

    Attributes:
        results: One for each trial.
        notes: What limits the report, such as that the operator ran in the caller's process.
        failures: The results whose status is "failed".
        ok: Whether there are no failures.

    Examples:
        >>> gridkit.testing.check_op(torch.sin, (torch.randn(3),), checks="layout").failures
        []
    """

    results: tuple[Result, ...]
    notes: tuple[str, ...] = ()

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == Status.FAILED]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("check", "case", "result", "")]
        for result in self.results:
            status = "FAILED" if result.status == Status.FAILED else str(result.status)
            rows.append((result.check, result.case, status, result.detail))
        widths = [max(len(row[column]) for row in rows) + 2 for column in range(3)]
        lines = []
        for *cells, detail in rows:
            padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append(("".join(padded) + detail).rstrip())
        again = dict.fromkeys(f"To reproduce: {failure.reproduce}" for failure in self.failures)
        return "\n".join([*lines, *again, *self.notes])

    __repr__ = __str__
