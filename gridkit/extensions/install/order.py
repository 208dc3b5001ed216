"""What the user asks of `gridkit install`, and what cannot be asked."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.system.python.commands import editable_install


@dataclass(frozen=True)
class Order:
    target: str  # A folder, an archive, a URL or a requirement.
    pip_arguments: tuple[str, ...] = ()
    repair: bool = True
    check_packages: bool = True  # Whether the Python half must import too.
    allow_partial: bool = False  # Whether the build may leave extensions out.
    wheel_dir: Path | None = None
    # Only a rebuild gives these.
    switches: Mapping[str, str] = field(default_factory=dict)  # The environment overrules them.
    fingerprint: str = ""  # What a download must still be.


def check_pip_arguments(words: list[str]) -> None:
    if {"-e", "--editable"} & {word.partition("=")[0] for word in words}:
        message, fix = "it installs a wheel, which cannot be editable.", editable_install(".")
        raise UsageError(Finding.error(Code.SETTING, "gridkit install", message, fix))
    if any(word.startswith(("-r", "--requirement")) for word in words):
        message = "expected one project, found a file of requirements too."
        fix = "Install that with pip, and give each extension to a `gridkit install` of its own."
        raise UsageError(Finding.error(Code.SETTING, "gridkit install", message, fix))


def make_wheel_dir(typed: str | None, dry_run: bool = False) -> Path | None:
    """A dry run only checks. Raises UsageError if no wheel can be put there."""
    if typed is None:
        return None
    folder = Path(os.path.abspath(os.path.expanduser(typed)))
    try:
        if not typed:
            raise OSError(0, "the name is empty")
        if not dry_run:
            folder.mkdir(parents=True, exist_ok=True)
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        message = f"expected a folder that can be written to, found {typed!r}: {reason}."
        fix = "Give another folder. It is made if it does not exist."
        raise UsageError(Finding.error(Code.SETTING, "--wheel-dir", message, fix)) from None
    return folder
