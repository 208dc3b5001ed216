"""Installs extensions again, each from its record, unless it fits already."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import parse_wheel_filename

from gridkit.base.findings import Code, Finding, FindingError, Word
from gridkit.extensions.install import rebuilding
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pipeline import Outcome
from gridkit.extensions.plan import Setup
from gridkit.system.machine.arch import Arch
from gridkit.system.python.installed import Package


class Status(Word):
    REBUILT = "rebuilt"
    FITS = "fits"
    FAILED = "failed"


@dataclass
class Rebuild:
    name: str
    status: Status = Status.FAILED
    source: str | None = None
    outcome: Outcome = field(default_factory=Outcome)
    findings: list[Finding] = field(default_factory=list)  # Beyond the outcome's.


def rebuild(
    package: Package,
    planned: Setup,
    install: Callable[[Package, Order], Outcome],
    gpus: Sequence[Arch],
    force: bool,
    wheel_dir: Path | None,
) -> Rebuild:
    """`planned` is of a dry run, so that nothing is fetched for what fits already."""
    result = Rebuild(package.name)
    try:
        origin = rebuilding.origin_of(package)
        result.source = origin.source
        # A wheel that is asked for must be built.
        if not force and wheel_dir is None and rebuilding.fits(package, origin, planned):
            return replace(result, status=Status.FITS)
        order = replace(rebuilding.order_for(package, origin, gpus), wheel_dir=wheel_dir)
        if unset := [n for n in origin.withheld if not n.startswith("-") and n not in os.environ]:
            message = f"it was built with {', '.join(unset)} set, which its record leaves out."
            fix = "If the build depends on that, set it and rebuild with --force."
            result.findings.append(Finding.warning(Code.SETTING, package.name, message, fix))
        result.outcome = outcome = install(package, order)
        if outcome.installed and outcome.wheel:
            if (built := parse_wheel_filename(outcome.wheel)[0]) != package.name:
                message = f"its source now builds {built}, which was installed beside it."
                fix = "Uninstall the one that you do not want."
                raise FindingError(Finding.error(Code.NOT_INSTALLED, package.name, message, fix))
            result.status = Status.REBUILT
        elif origin.redacted:
            message = "the record leaves out the password, token or query of a URL."
            fix = "If pip needs it, put it in ~/.netrc, or give the whole URL to `gridkit install`."
            result.findings.append(Finding.note(Code.SETTING, package.name, message, fix))
    except FindingError as error:
        result.findings += error.findings
    return result
