"""What an install would take from the environment."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from packaging.utils import parse_wheel_filename

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.diagnose.doctor.report import Diagnosis
from gridkit.extensions.install import downloads, wheels
from gridkit.extensions.install.building import Built
from gridkit.extensions.install.pip import installs_elsewhere
from gridkit.extensions.plan import Setup
from gridkit.system.binary import fatbin
from gridkit.system.python import commands, installed
from gridkit.system.python.installed import Package
from gridkit.system.python.origin import Origin

# Not the libraries that auditwheel adds, whose names change with each build.
_MODULE = re.compile(r"((?:\w+/)*\w+)(?:\.[\w-]+)?\.(so|py)")


def _modules(files: Iterable[str], suffix: str) -> dict[str, str]:
    """Each one's file, by its dotted name."""
    found = filter(None, map(_MODULE.fullmatch, files))
    return {each[1].replace("/", "."): each[0] for each in found if each[2] == suffix}


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:8]) + (f" and {len(ordered) - 8} more" if ordered[8:] else "")


def _record(package: Package) -> Origin | None:
    with contextlib.suppress(ValueError):
        return package.origin()
    return None


def record_before(wheel: Path, setup: Setup) -> Origin | None:
    """That of the package which the wheel replaces."""
    old = installed.packages(setup.python.sites).get(parse_wheel_filename(wheel.name)[0])
    return _record(old) if old else None


def _has_kernels(binary: Path) -> bool:
    with contextlib.suppress(FindingError):
        return bool(fatbin.read(binary).containers)
    return False


def _lost(old: Package, files: list[str], report: Diagnosis, origin: Origin) -> list[str]:
    site, record = old.info.parent, _record(old)
    present = [name for name in old.files if os.path.isfile(site / name)]
    had, has = _modules(present, "so"), _modules(files, "so")
    lost = [name for name in had if name not in has]
    with_kernels = [item.path for item in report.extensions if item.cubins or item.ptx]
    for name in had.keys() & has.keys():
        if not any(path.endswith(has[name]) for path in with_kernels):
            lost += [f"the CUDA kernels of {name}"] * _has_kernels(site / had[name])
    # With other sources, a Python module may be gone on purpose.
    if record and record.fingerprint and record.fingerprint == origin.fingerprint:
        lost += _modules(present, "py").keys() - _modules(files, "py").keys()
    return lost


def _place(source: str) -> str:
    """Without what only chooses a version."""
    if "://" not in source and not os.path.isabs(source):
        return "the package index"
    return downloads.at_commit(source.rpartition(" ")[2] if "://" in source else source, "*")


def is_installed_from(name: str, url: str, setup: Setup) -> bool:
    """A URL that names no commit is met by any."""
    package = installed.packages(setup.python.sites).get(name)
    record = package and _record(package)
    source = record.source if record else package and package.pips_source
    if not source or "://" not in source:  # A folder may have changed.
        return False
    source = source.rpartition(" ")[2]
    return source == url or (downloads.may_have_moved(url) and _place(source) == _place(url))


def is_importable(module: str, setup: Setup) -> bool:
    return any(each.provides(module) for each in installed.packages(setup.python.sites).values())


def _from_elsewhere(old: Package, origin: Origin) -> list[Finding]:
    record = _record(old)
    source = record.source if record else old.pips_source or old.pips_wheel or old.name
    if _place(source) == _place(origin.source):
        return []
    was = _place(source) if source == old.name else source
    message = f"this replaces {old.name} {old.version}, which came from {was}."
    fix = "Packages of one name may differ. If you need both, give each an environment."
    return [Finding.warning(Code.PACKAGE_MISMATCH, old.name, message, fix)]


def _overwritten(others: Mapping[str, Package], files: list[str]) -> list[Finding]:
    def importable(names: Iterable[str]) -> set[str]:
        return {*_modules(names, "so"), *_modules(names, "py")}

    new, findings = importable(files), []
    for package in others.values():
        if shared := new & importable(package.files):
            message = f"this overwrites its {_listed(shared)}."
            fix = "If you need both packages, give each an environment."
            findings.append(Finding.warning(Code.PACKAGE_MISMATCH, package.name, message, fix))
    return findings


def judge(built: Built, report: Diagnosis, origin: Origin, setup: Setup) -> list[Finding]:
    """An error for what would be lost, and a warning for what is replaced."""
    assert built.wheel
    if installs_elsewhere(origin.pip_arguments):
        return []
    packages, files = installed.packages(setup.python.sites), wheels.names(built.wheel)
    old = packages.pop(parse_wheel_filename(built.wheel.name)[0], None)
    if old and (lost := _lost(old, files, report, origin)):
        message = f"the installed {old.version} has {_listed(lost)}, and the new build has not."
        fix = f"If that is meant, first run: {commands.pip(setup.python, 'uninstall', old.name)}"
        if built.untried_switches:
            fix = f"Set what turns that on: it reads {', '.join(built.untried_switches)}. {fix}"
        return [Finding.error(Code.EXTENSION_MISSING, old.name, message, fix)]
    return [*(_from_elsewhere(old, origin) if old else []), *_overwritten(packages, files)]
