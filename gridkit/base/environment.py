"""Reading settings from environment variables."""

import math
from collections.abc import Mapping

from gridkit.base.findings import Code, Finding, UsageError

_SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(
    ("0", "false", "off", "no"), False
)


def text(env: Mapping[str, str], name: str) -> str:
    """Without the white space and quotes that env files leave around a value."""
    value = env.get(name, "").strip()
    is_quoted = len(value) > 1 and value[0] in "\"'" and value[-1] == value[0]
    return value[1:-1] if is_quoted else value


def _refuse(name: str, expected: str, found: str) -> UsageError:
    message = f"expected {expected}, found {found!r}."
    return UsageError(Finding.error(Code.SETTING, name, message, f"Correct {name} or unset it."))


def switch(env: Mapping[str, str], name: str) -> bool | None:
    value = text(env, name)
    if value and value.lower() not in _SWITCHES:
        raise _refuse(name, "0 or 1", value)
    return _SWITCHES.get(value.lower())


def count(env: Mapping[str, str], name: str) -> int | None:
    value = text(env, name)
    if value and not (value.isdecimal() and int(value) > 0):
        raise _refuse(name, "a whole number above 0", value)
    return int(value) if value else None


def seconds(env: Mapping[str, str], name: str, default: float) -> float:
    value = text(env, name)
    try:
        limit = float(value or default)
    except ValueError:
        limit = math.nan
    if not 0 < limit < math.inf:
        raise _refuse(name, "a number of seconds above 0", value)
    return limit
