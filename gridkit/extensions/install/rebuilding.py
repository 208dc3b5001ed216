"""Builds installed extensions again: which of them, from what, and whether they need it."""

import contextlib
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from gridkit.base.findings import Code, Finding, FindingError, UsageError, Word
from gridkit.build import location, store
from gridkit.extensions.install import checks, downloads, fingerprint
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pipeline import Outcome
from gridkit.extensions.plan import Setup
from gridkit.system.binary.coverage import Runs
from gridkit.system.machine.arch import Arch
from gridkit.system.python import commands
from gridkit.system.python.installed import Package
from gridkit.system.python.origin import Origin

_OWN = "gridkit-torch"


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
        origin = origin_of(package)
        result.source = origin.source
        # A wheel that is asked for must be built.
        if not force and wheel_dir is None and fits(package, origin, planned):
            return replace(result, status=Status.FITS)
        order = replace(order_for(package, origin, gpus), wheel_dir=wheel_dir, use_cache=not force)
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


def _unknown(name: str, packages: Mapping[str, Package]) -> Finding:
    known = ", ".join(package.name for package in packages.values() if package.has_record)
    message = "expected the name of an installed package or of its module, found neither."
    fix = f"Choose from: {known}." if known else "`gridkit install` has put nothing in here yet."
    if "://" in name:
        fix += " Give a URL to `gridkit install`."
    elif os.sep in name or os.path.exists(name):
        fix += f" For a source, run: {commands.gridkit(f'install {shlex.quote(name)}')}"
    return Finding.error(Code.SETTING, name, message, fix)


def _by_name(name: str, packages: Mapping[str, Package]) -> Package:
    if exact := packages.get(canonicalize_name(name)):
        return exact
    found = [package for package in packages.values() if name and package.provides(name)]
    found = [package for package in found if package.has_record] or found
    if not found:
        raise UsageError(_unknown(name, packages))
    if len(found) > 1:
        message = "is a module of several packages."
        fix = f"Choose from: {', '.join(package.name for package in found)}."
        raise UsageError(Finding.error(Code.SETTING, name, message, fix))
    return found[0]


def named(names: Sequence[str], packages: Mapping[str, Package]) -> list[Package]:
    """Raises UsageError, so that a misspelt name is told before anything compiles."""
    found = []
    for name in names:
        package = None if name == "gridkit" else _by_name(name, packages)
        if package is None or package.name == _OWN:
            message = "gridkit's own kernels are rebuilt without a name."
            raise UsageError(Finding.error(Code.SETTING, name, message, store.command()))
        found.append(package)
    return list(dict.fromkeys(found))


def recorded(packages: Mapping[str, Package]) -> list[Package]:
    """The oldest install first, which is the order that once worked."""
    found = [package for package in packages.values() if package.has_record]
    return sorted(found, key=lambda package: package.info.stat().st_mtime_ns)


def in_order(packages: Sequence[Package]) -> list[Package]:
    """Each after those that it requires: it is imported before it is installed, and so are they."""
    waiting, ordered = list(packages), []
    while waiting:
        names = {package.name for package in waiting}
        ready = (package for package in waiting if not package.requires & (names - {package.name}))
        ordered.append(next(ready, waiting[0]))
        waiting.remove(ordered[-1])
    return ordered


def _cannot(package: Package, message: str, fix: str = "") -> FindingError:
    fix = fix or commands.gridkit(f"install {commands.UNKNOWN_SOURCE}")
    return FindingError(Finding.error(Code.NOT_INSTALLED, package.name, message, fix))


def origin_of(package: Package) -> Origin:
    """From its record, or else from what pip noted. Raises FindingError if neither tells."""
    if package.has_record:
        try:
            return package.origin()
        except ValueError as error:
            message = f"its record in {package.info} is damaged, or a newer gridkit's: {error}."
            raise _cannot(package, message) from None
    source = package.pips_source
    if source is None:
        raise _cannot(
            package, "it did not come through `gridkit install`, so its source is unknown."
        )
    # Its requirements were settled when pip installed it.
    return Origin(source, pip_arguments=("--no-deps",), editable=package.is_editable)


def _is_local(origin: Origin) -> bool:
    return os.path.isabs(origin.source)


def order_for(package: Package, origin: Origin, gpus: Sequence[Arch] = ()) -> Order:
    """Raises FindingError unless the source that was installed can be had."""
    source = origin.source
    order = Order(
        source,
        origin.pip_arguments,
        origin.repair,
        origin.check_packages,
        origin.allow_partial,
        editable=origin.editable,
        switches=origin.switches,
        # A folder or an archive of the user's own is built as it is now.
        fingerprint="" if _is_local(origin) else origin.fingerprint,
    )
    named = [f"--gpu={','.join(map(str, gpus))}"] if gpus else []
    if _is_local(origin) and not os.path.exists(source):
        command = downloads.install_command(replace(order, target="."), *named)
        fix = f"In its new folder, run: {command}"
        raise _cannot(package, f"its source, {source}, is no longer there.", fix)
    if downloads.may_have_moved(source):
        fix = f"To build what it holds now, run: {downloads.install_command(order, *named)}"
        raise _cannot(package, f"its record names no commit of {source}.", fix)
    options = [name for name in origin.withheld if name.startswith("-")]
    if options and not _is_local(origin) and "://" not in source:
        message = f"it came through {', '.join(options)}, and a kept wheel holds no such address."
        command = downloads.install_command(order, *named)
        raise _cannot(package, message, f"Add that option after a --, and run: {command}")
    if origin.redacted:  # pip would ask for the password where nobody sees it.
        return replace(order, pip_arguments=(*order.pip_arguments, "--no-input"))
    return order


def _is_edited(origin: Origin) -> bool:
    """A source that is not on this machine cannot have been edited here."""
    source = Path(origin.source)
    if not _is_local(origin) or not source.exists():
        return False
    expected = {source: origin.fingerprint}
    if source.is_dir():
        expected |= {source / name: digest for name, digest in origin.other_inputs.items()}
    return any(fingerprint.of(path) != digest for path, digest in expected.items())


def fits(package: Package, origin: Origin, setup: Setup) -> bool:
    """Whether it is of these very sources and torch, can load, and has a cubin for each GPU."""
    torch, binaries = setup.python.torch, [*package.binaries, *map(Path, origin.binaries)]
    if not torch or (origin.torch, origin.cuda) != (torch.version, str(torch.cuda or "")):
        return False
    if not binaries or not all(path.is_file() for path in binaries) or _is_edited(origin):
        return False
    if any(os.environ.get(name, value) != value for name, value in origin.switches.items()):
        return False
    report = checks.examine(binaries, setup)
    verdicts = {runs for item in report.extensions for runs in item.runs.values()}
    return report.ok and verdicts <= {Runs.NATIVE, Runs.CPU_ONLY}


def left_out(packages: Mapping[str, Package], setup: Setup | None) -> list[Finding]:
    """What `--all` does not build, and might be expected to."""
    findings = []
    for package in packages.values():
        is_other = not package.has_record and package.name != _OWN
        if is_other and package.pips_source and package.binaries:
            message = "was left out, because it did not come through `gridkit install`."
            fix = commands.gridkit(f"rebuild {shlex.quote(package.name)}")
            findings.append(Finding.note(Code.NOT_INSTALLED, package.name, message, fix))
    if setup is None:
        return findings
    machine = setup.facts.machine
    with contextlib.suppress(FindingError):  # The toolkit works without the kernels.
        own = store.available(*location.find())
        if any(store.choose(own, gpu, machine) is None for gpu in machine.kinds):
            message = "its own kernels do not cover these GPUs, and --all leaves them as they are."
            fix = store.command(machine.gpus)
            findings.append(Finding.warning(Code.ARCH_MISSING, "gridkit", message, fix))
    return findings
