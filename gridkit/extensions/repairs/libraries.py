"""Libraries of nothing but headers, which a project expects the system to have."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from gridkit.base import environment
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.repairs.log import Error
from gridkit.toolchain import parts
from gridkit.toolchain.fetching import kept
from gridkit.toolchain.parts import Headers

NAME = "header_library"
# By how an include starts. GLM is left out, as its versions initialise a matrix differently.
_LIBRARIES = {
    ("google/dense_hash_", "google/sparse_hash_", "sparsehash/"): parts.SPARSEHASH,
    ("Eigen/", "eigen3/", "unsupported/Eigen/"): parts.EIGEN,
}


def _say(text: str) -> None:
    print(f"gridkit: {text}", file=sys.stderr)


def _is_within_reach(library: Headers) -> bool:
    may_fetch = environment.switch(os.environ, "GRIDKIT_FETCH") is not False
    return may_fetch or parts.folder(library).is_dir()


def _provide(library: Headers, header: str, overlay: Path) -> None:
    kept.ensure(library, f"{header} is missing.", [library], _say)
    include = parts.folder(library) / "include"
    # Copies, as the cache may be cleared. Projects include Eigen with and without `eigen3/`.
    for folder in (include, *include.glob("eigen3")):
        shutil.copytree(folder, overlay, dirs_exist_ok=True)


def supply(errors: Iterable[Error], overlay: Path, project: Path) -> Iterator[Repair]:
    """Puts what the errors miss into the overlay. Raises FindingError if a fetch fails."""
    for error in errors:
        header = error.missing_header
        for starts, library in _LIBRARIES.items():
            is_missed = header.startswith(starts) and not (overlay / header).exists()
            if is_missed and _is_within_reach(library):
                _provide(library, header, overlay)
                if (overlay / header).exists():
                    why = f"the system lacks the headers of {library}. conda-forge's stand in."
                    yield Repair(NAME, why, (os.path.relpath(error.source.path, project),))
