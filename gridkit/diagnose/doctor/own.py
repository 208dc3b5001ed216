"""gridkit's own CUDA binaries, of which each GPU runs only the one that the loader chooses."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gridkit.base.findings import Code, Finding
from gridkit.build import store
from gridkit.build.record import PACKAGE, Record
from gridkit.build.store import Build
from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.search import Candidate, Found
from gridkit.system.machine.gpus import Gpu, Machine


def add_rebuilds(found: Found, python: Path, env: Mapping[str, str]) -> list[list[Build]]:
    """Adds the cache's binaries to what was found. Returns the builds of each installation."""
    packages: dict[Path, Path] = {}  # Each with one of the files that were found in it.
    for real, source in found.candidates.items():
        if source.path.parent.name == PACKAGE and source.root is None:
            packages.setdefault(source.path.parent, real)
    installations = []
    for package, member in packages.items():
        try:
            known = store.available(package, Record.load(package), env)
            _, damaged = store.survey(store.shelf(package, env))
        except (OSError, ValueError, TypeError, KeyError):
            continue  # Without a record it has no rebuilds, and is judged like any extension.
        installations.append(known)
        for folder in damaged:
            message = "this rebuild of gridkit is damaged, and is not used."
            fix = f"If a GPU here needs it: {store.command(python=python)}"
            found.findings.append(Finding.warning(Code.UNREADABLE, str(folder), message, fix))
        for binary in [build.binary for build in known if build.rebuilt]:
            source = Candidate(binary, str(binary), "gridkit rebuild", is_rebuild=True)
            found.candidates[binary.resolve()] = source
            for paths in found.named.values():
                if member in paths:
                    paths.append(binary.resolve())
    return installations


def served_by(
    path: Path, installations: list[list[Build]], examined: Sequence[Binary], machine: Machine
) -> Iterable[Gpu]:
    """The GPUs that would get this binary, or that none can run on, if it is the installed one."""
    # Judged from the files, as they may belong to another Python than this one.
    unloadable = {
        binary.source.path
        for binary in examined
        if binary.closure and (binary.closure.missing or binary.closure.too_old)
    }

    def loads(build: Build) -> bool:
        return build.binary not in unloadable

    def given_to(gpu: Gpu, known: list[Build]) -> Path:
        return (store.choose(known, gpu, machine, loads) or known[-1]).binary

    for known in installations:
        if any(build.binary == path for build in known):
            return [gpu for gpu in machine.gpus if given_to(gpu, known) == path]
    return machine.gpus
