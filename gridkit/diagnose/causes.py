"""The form of a cause, and the wording of those that both `doctor` and `explain` report."""

import shlex
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gridkit.errors import Code, Finding, Severity

Values = Mapping[str, str]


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
        message, fix = (_Formatter().vformat(text, (), values) for text in (self.message, self.fix))
        return Finding(self.code, severity, subject, message, fix)
