"""How the binaries that were found came to be installed."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from gridkit.diagnose.doctor.search import Candidate
from gridkit.system.python.installed import Package


@dataclass(frozen=True)
class Provenance:
    name: str
    has_record: bool  # Whether `gridkit install` built it.
    source: str | None  # What pip noted, if that is still there.
    is_editable: bool


def trace(
    binaries: Iterable[Candidate], packages: Mapping[str, Package]
) -> dict[Candidate, Provenance]:
    found = {}
    for binary in binaries:
        package = packages.get(canonicalize_name(binary.package or ""))
        # One in an archive is not the installed one, whatever its name.
        if package is None or binary.root is not None:
            continue
        source = package.pips_source
        if source and os.path.isabs(source) and not os.path.exists(source):
            source = None
        found[binary] = Provenance(package.name, package.has_record, source, package.is_editable)
    return found
