"""The one form in which every part of gridkit reports a problem."""

from dataclasses import InitVar, dataclass
from enum import Enum, Flag, auto
from typing import TYPE_CHECKING

from gridkit.errors import GridkitError


class Word(str, Enum):
    """An enum whose members appear in text and JSON as their values, as Python 3.11's StrEnum."""

    def __str__(self) -> str:
        return str(self.value)


class Severity(Word):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Code(Word):
    """The kind of a problem. docs/troubleshooting.md has an entry for each."""

    ARCH_MISSING = "arch_missing"
    ARCH_REQUEST = "arch_request"
    PTX_TOO_NEW = "ptx_too_new"
    CPU_ONLY_BUILD = "cpu_only_build"
    TOOLKIT_CANNOT_TARGET = "toolkit_cannot_target"
    CUDA_VERSION_MISMATCH = "cuda_version_mismatch"
    TORCH_ABI = "torch_abi"
    SYSTEM_LIBRARY = "system_library"
    HOST_TOOLCHAIN = "host_toolchain"
    SOURCE_OR_HEADERS = "source_or_headers"
    DRIVER = "driver"
    BUILD_PROCESS = "build_process"
    DTYPE = "dtype"
    UNREADABLE = "unreadable"
    EXTENSION_MISSING = "extension_missing"
    PACKAGE_MISMATCH = "package_mismatch"
    GPU_UNSUPPORTED = "gpu_unsupported"
    ILLEGAL_ACCESS = "illegal_access"

    # gridkit's own.
    WRONG_RESULT = "wrong_result"
    LAUNCH_FAILED = "launch_failed"
    CRASHED = "crashed"
    HUNG = "hung"
    SILENT = "silent"
    STOPPED = "stopped"
    ODD_NODE = "odd_node"
    GPU_SHARED = "gpu_shared"
    ALL_REDUCE = "all_reduce"
    NOT_INSTALLED = "not_installed"
    SETTING = "setting"
    REFUSED = "refused"
    UNCHECKED = "unchecked"


class Cure(Flag):
    """What helps, for code to act on."""

    NONE = 0
    REBUILD = auto()  # The fix says to build the binary again.
    # The command line words the others.
    MEND_PROJECT = auto()  # It takes the place of the fix.
    ALLOW_PARTIAL = auto()
    ALLOW_REPAIRS = auto()


@dataclass(frozen=True)
class Finding:
    code: Code
    severity: Severity
    subject: str
    message: str
    fix: str = ""
    # No fields, so that `asdict` gives the JSON form. `replace` keeps them, which mypy cannot tell.
    if TYPE_CHECKING:
        cure: Cure = Cure.NONE
        line: str = ""  # The line of a log that shows it.
    else:
        cure: InitVar[Cure] = Cure.NONE
        line: InitVar[str] = ""

    def __post_init__(self, *values: object) -> None:
        vars(self).update(zip(("cure", "line"), values, strict=True))

    @staticmethod
    def error(code: Code, subject: str, message: str, fix: str = "") -> "Finding":
        return Finding(code, Severity.ERROR, subject, message, fix)

    @staticmethod
    def warning(code: Code, subject: str, message: str, fix: str = "") -> "Finding":
        return Finding(code, Severity.WARNING, subject, message, fix)

    @staticmethod
    def note(code: Code, subject: str, message: str, fix: str = "") -> "Finding":
        return Finding(code, Severity.NOTE, subject, message, fix)

    @property
    def is_error(self) -> bool:
        return self.severity == Severity.ERROR

    @staticmethod
    def from_json(fields: dict[str, str]) -> "Finding":
        code, severity = Code(fields["code"]), Severity(fields["severity"])
        return Finding(code, severity, fields["subject"], fields["message"], fields["fix"])

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}" + (f"\nFix: {self.fix}" if self.fix else "")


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
