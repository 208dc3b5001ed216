"""What the user asks of `gridkit install`, and what cannot be asked."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gridkit.base.findings import Code, Finding, UsageError


@dataclass(frozen=True)
class Order:
    target: str  # A folder, an archive, a URL or a requirement.
    pip_arguments: tuple[str, ...] = ()
    repair: bool = True
    check_packages: bool = True  # Whether the Python half must import too.
    allow_partial: bool = False  # Whether the build may leave extensions out.
    wheel_dir: Path | None = None
    editable: bool = False
    extras: tuple[str, ...] = ()
    use_cache: bool = True
    only_if_extension: bool = False  # Any other project is left to pip.
    is_optional: bool = False  # Nobody named it, so it is left out unless it is an extension.
    # Only a rebuild gives these.
    switches: Mapping[str, str] = field(default_factory=dict)  # The environment overrules them.
    fingerprint: str = ""  # What a download must still be.

    @property
    def identity(self) -> str:
        """The same for every way to name one folder."""
        path = os.path.expanduser(self.target)
        if os.path.basename(path) in ("setup.py", "pyproject.toml"):
            path = os.path.dirname(path) or "."
        return os.path.realpath(path) if os.path.exists(path) else self.target

    @property
    def label(self) -> str:
        return os.path.basename(self.identity.rstrip("/")).partition("@")[0].strip() or self.target


def check_pip_arguments(words: list[str]) -> None:
    for word in words:
        if word.startswith(("-e", "--editable", "-r", "--requirement")):
            message = f"expected {word} among gridkit's own options, found it among pip's."
            fix = "Put it before the --."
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
