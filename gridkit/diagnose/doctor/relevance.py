"""Whether a target has anything to do with torch or CUDA, so that a rebuild could help it."""

import re

from packaging.utils import canonicalize_name

from gridkit.diagnose.doctor import imports
from gridkit.diagnose.doctor.observe import Observed
from gridkit.diagnose.doctor.search import Candidate
from gridkit.system.python.installed import Package

_RELATED_NAME = re.compile(r"torch|cuda|nvidia")
_IMPORTS_TORCH = re.compile(r"^[ \t]*(?:import|from) torch\b", re.MULTILINE)


def _may_be_related(package: Package) -> bool:
    if package.has_record or package.is_editable or not package.files:
        return True  # gridkit built it, or its list of files tells nothing.
    if any(map(_RELATED_NAME.search, [package.name, *package.requires])):
        return True
    if any(file.endswith((".cu", ".cuh")) for file in package.files):
        return True
    # Many extensions do not declare that they need torch.
    scripts = (package.info.parent / file for file in package.files if file.endswith(".py"))
    return any(_IMPORTS_TORCH.search(imports.text_of(script)) for script in scripts)


def is_unrelated(argument: str, sources: list[Candidate], seen: Observed) -> bool:
    """Only of an installed package is enough known to say so. `sources` are its binaries."""
    if any(binary.is_extension and binary.source in sources for binary in seen.extensions):
        return False
    if any(source.archive or not source.package for source in sources):
        return False
    names = {canonicalize_name(name) for name in (argument, *(s.package or "" for s in sources))}
    packages = [p for p in seen.packages.values() if p.name in names or p.provides(argument)]
    return bool(packages) and not any(map(_may_be_related, packages))
