"""The exceptions, and the one form in which every part of gridkit reports a problem."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    subject: str
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}" + (f"\nFix: {self.fix}" if self.fix else "")


class GridkitError(RuntimeError):
    """gridkit cannot be built, loaded or run on this machine."""


class CudaError(GridkitError):
    """A CUDA call or a launch failed. `code` is the CUDA runtime's error number."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class FindingError(GridkitError):
    """A failure whose causes are known."""

    def __init__(self, *findings: Finding | str) -> None:
        # A plain message arrives when torch raises a worker's exception again by its type.
        super().__init__(*findings)
        self.findings = tuple(finding for finding in findings if isinstance(finding, Finding))

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class UsageError(FindingError):
    """A setting or an argument is invalid."""
