"""What makes a download the same next time: its commit, or else its fingerprint."""

import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from gridkit.base import process
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.extensions.install.order import Order
from gridkit.system.python import commands

_GIT_URL = re.compile(r"\bgit\+[\w+]+://[^\s#]+")


def commit(target: str, project: Path) -> str:
    """Of the clone that pip made. Empty for any other kind of source."""
    if not _GIT_URL.search(target):
        return ""
    outcome = process.run(["git", "-C", str(project), "rev-parse", "HEAD"], 60)
    found = re.search(r"^[0-9a-f]{40,64}$", outcome.output, re.MULTILINE)
    return found[0] if found else ""


def _split(url: str) -> tuple[str, str]:
    """The repository, and the branch, tag or commit."""
    address, _, revision = url.rpartition("@")
    return (address, revision) if "@" in urlsplit(url).path else (url, "")


def at_commit(target: str, commit: str) -> str:
    if not commit:
        return target
    return _GIT_URL.sub(lambda found: f"{_split(found[0])[0]}@{commit}", target, count=1)


def may_have_moved(target: str) -> bool:
    """Whether it is a git URL that names no commit."""
    found = _GIT_URL.search(target)
    return bool(found and not re.fullmatch(r"[0-9a-f]{7,64}", _split(found[0])[1]))


def install_command(order: Order, *more: str) -> str:
    """The command that gives this order."""
    options = [*more, *["--no-repair"] * (not order.repair)]
    options += ["--no-package-check"] * (not order.check_packages)
    options += ["--editable"] * order.editable
    options += ["--allow-partial"] * order.allow_partial
    options += ["--", *order.pip_arguments] if order.pip_arguments else []
    settings = (f"{name}={shlex.quote(value)} " for name, value in order.switches.items())
    return "".join(settings) + commands.gridkit(shlex.join(["install", order.target, *options]))


def check_unchanged(order: Order, fingerprint: str) -> None:
    if order.fingerprint and order.fingerprint != fingerprint:
        message = "expected the sources that were installed, and found others there."
        fix = f"To take the new ones, run: {install_command(order)}"
        raise FindingError(Finding.error(Code.SOURCE_OR_HEADERS, order.target, message, fix))
