"""The form of a cause, and the wording of those that both `doctor` and `explain` report."""

import shlex
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gridkit.base.findings import Code, Cure, Finding, Severity

Values = Mapping[str, str]
# For the blank {rebuild}. Only the doctor knows the exact command.
_BY_HAND = "delete its build folder and run: pip install --no-build-isolation --no-cache-dir ."


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return shlex.quote(value) if conversion == "q" else super().convert_field(value, conversion)


@dataclass(frozen=True)
class Cause:
    """`message` and the fixes are format strings. `{name!q}` quotes a value for a shell."""

    code: Code
    message: str
    fix: str
    # The other fields are for logs.
    shows: tuple[str, ...] = ()  # The versions that bear on it.
    weight: Callable[[Values], int] = lambda values: 0  # Above 0: confirmed. Below: unlikely.
    # What gridkit's commands do about it. It is apart from `fix`, as they report without it.
    cure: str = ""
    curable: Callable[[Values], bool] = lambda values: True
    on_windows: str = ""  # The fix there, if it differs. gridkit's commands do not run there.

    def finding(self, subject: str, values: Values, severity: Severity = Severity.ERROR) -> Finding:
        values = {"rebuild": _BY_HAND, **values}
        message, fix = (_Formatter().vformat(text, (), values) for text in (self.message, self.fix))
        blanks = {name for _, name, _, _ in _Formatter().parse(self.fix)}
        cure = Cure.REBUILD if "rebuild" in blanks else Cure.NONE
        return Finding(self.code, severity, subject, message, fix, cure)


OTHER_TORCH = Cause(
    Code.TORCH_ABI,
    "the binary was built against another torch or C++ ABI. {torch_lacks}",
    "Take its wheel for exactly this torch and CUDA, or rebuild it against this torch: {rebuild}",
)
OTHER_CUDA_LIBRARY = Cause(
    Code.CUDA_VERSION_MISMATCH,
    "the CUDA libraries that get loaded are not those that the binary was built against.{lacking}",
    "Take other CUDAs off LD_LIBRARY_PATH, or rebuild with torch's CUDA: {rebuild}",
)
OTHER_PYTHON = Cause(
    Code.PACKAGE_MISMATCH,
    "the binary was built for another Python or system.{lacking}",
    "Take the wheel whose name has this Python and system, or build it here: {rebuild}",
)
BUILT_WITHOUT_CUDA = Cause(
    Code.CPU_ONLY_BUILD,
    "the binary was built without CUDA, as happens where its build sees no GPU or no nvcc.",
    "Take its wheel for this torch and CUDA. Or rebuild: {rebuild}",
)
UNDEFINED_SYMBOL = Cause(
    Code.SYSTEM_LIBRARY,
    "the binary cannot be loaded, as nothing defines: {symbols}. A library is missing or too old, "
    "its build left out a source file, or a declaration differs from its definition.",
    "Upgrade that library, or see that its setup.py has them all, and rebuild: {rebuild}",
)
LIBRARY_MISSING = Cause(
    Code.SYSTEM_LIBRARY,
    "the binary needs {library}, which the loader does not find.",
    "Install the package that has it, or rebuild here against the libraries that exist.",
)
OLD_GLIBC = Cause(
    Code.SYSTEM_LIBRARY,
    "the binary needs {version}, and {older}.",
    "Build it on this system, take a wheel for an older manylinux, or use a container.",
)
OLD_LIBSTDCXX = Cause(
    Code.SYSTEM_LIBRARY,
    OLD_GLIBC.message,
    "Get a newer libstdc++ (conda install -c conda-forge libstdcxx), or rebuild here with the "
    "environment's own compiler.",
)
STALE_LOCK = Cause(
    Code.BUILD_PROCESS,
    "if no build is running, the lock is stale, and torch before 2.14 waits for ever.",
    "rm {lock}",
)
