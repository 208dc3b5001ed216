"""Repair: which packages a project needs for its build, and this environment lacks."""

import importlib.metadata
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from gridkit.extensions.install.repair import Repair

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A module's name may be a stranger's package on PyPI, so nothing is fetched on a guess.
PROVIDERS = {
    "pkg_resources": "setuptools<81",
    "Cython": "Cython",
    "skbuild": "scikit-build",
    "yaml": "PyYAML",
    "git": "GitPython",
} | {
    name: name
    for name in (
        *("cffi", "cmake", "jinja2", "numpy", "packaging", "psutil", "pybind11", "requests"),
        *("setuptools_scm", "six", "toml", "tomli", "torchvision", "tqdm", "versioneer", "wheel"),
    )
}
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")


def _parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        try:
            requirement = Requirement(line.partition(" #")[0].strip())
        except InvalidRequirement:
            continue  # A comment or an option. pip reports a bad build requirement itself.
        if requirement.marker is None or requirement.marker.evaluate():
            yield requirement


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def tools(search_path: str) -> list[str]:
    """What every build needs."""
    missing = [] if shutil.which("ninja", path=search_path) else ["ninja"]
    # By their metadata: even looking for a module of setuptools imports it, with side effects.
    setuptools = next(iter(importlib.metadata.distributions(name="setuptools")), None)
    if setuptools is None:
        missing.append("setuptools")
    elif Version(setuptools.version) < Version("70.1") and not _is_installed("wheel"):
        missing.append("setuptools>=70.1,<81")  # It builds wheels, and still has pkg_resources.
    return missing


def declared(project: Path) -> list[str]:
    """Those of pyproject.toml. An installed version serves: the binary will meet that one."""
    try:
        settings = tomllib.loads((project / "pyproject.toml").read_text(errors="replace"))
    except (FileNotFoundError, tomllib.TOMLDecodeError):
        return []  # pip reports a damaged file.
    wanted = _parsed(settings.get("build-system", {}).get("requires", []))
    brings_own_numpy = {"oldest-supported-numpy"}
    return [
        str(requirement)
        for requirement in wanted
        if not _is_installed(requirement.name)
        and canonicalize_name(requirement.name) not in brings_own_numpy
    ]


def shown_by(log: str, project: Path) -> list[str]:
    """What provides the module that setup.py failed to import, if that is certain."""
    modules = _MISSING_MODULE.findall(log)
    if not modules:
        return []
    module = modules[-1]
    if module in PROVIDERS:
        return [PROVIDERS[module]]
    lists = [*project.glob("requirements*.txt"), *project.glob("requirements/*.txt")]
    lines = [line for path in lists for line in path.read_text(errors="replace").splitlines()]
    named = (r for r in _parsed(lines) if canonicalize_name(r.name) == canonicalize_name(module))
    return [str(requirement) for requirement in named][:1]


def repair(requirements: Iterable[str]) -> Repair:
    why = f"the build needs {', '.join(requirements)}, which it gets apart from your environment."
    return Repair("build_requirements", why)
