"""The parts of a toolchain that gridkit can fetch, and where it keeps them."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gridkit.base import cache
from gridkit.base.findings import Word
from gridkit.system.machine.releases import FIRST_ON_PYPI, RELEASES, Version

# A file in the folder of every part. It lists the packages.
MANIFEST = "gridkit-packages.txt"

CUDA_ON_CONDA_FORGE = tuple(
    map(Version.parse, ("12.0", "12.1", "12.2", "12.4", "12.6", "12.8", "12.9", "13.0"))
)
# Every CUDA from 12.0 accepts it.
_USUAL_GCC = 12


class Source(Word):
    CONDA_FORGE = "conda-forge"
    PYPI = "PyPI"


@dataclass(frozen=True)
class Cuda:
    version: Version
    source: Source = Source.CONDA_FORGE

    @property
    def name(self) -> str:
        return f"cuda-{self.version}" + ("-pypi" if self.source == Source.PYPI else "")

    def __str__(self) -> str:
        return f"CUDA {self.version}"


@dataclass(frozen=True)
class Gcc:
    major: int = _USUAL_GCC
    source: Source = Source.CONDA_FORGE

    @property
    def name(self) -> str:
        return f"gcc-{self.major}"

    def __str__(self) -> str:
        return f"g++ {self.major}"


@dataclass(frozen=True)
class Headers:
    """A library with nothing to link."""

    package: str
    version: str
    source: Source = Source.CONDA_FORGE

    @property
    def name(self) -> str:
        return f"{self.package}-{self.version}"

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


Part = Cuda | Gcc | Headers
SPARSEHASH, EIGEN = Headers("sparsehash", "2.0"), Headers("eigen", "3.4")


def gcc_for(cuda: Version) -> Gcc:
    limits = [release.newest_gcc for release in RELEASES if release.version == cuda]
    return Gcc(min([_USUAL_GCC, *limits]))


KNOWN: tuple[Part, ...] = (
    *dict.fromkeys(gcc_for(release.version) for release in RELEASES),
    *(Cuda(version) for version in CUDA_ON_CONDA_FORGE),
    *(Cuda(r.version, Source.PYPI) for r in RELEASES if r.version >= FIRST_ON_PYPI),
    SPARSEHASH,
    EIGEN,
)


def folder(part: Part, env: Mapping[str, str] = os.environ) -> Path:
    """It exists only if it is complete. A home may be shared by nodes of several processors."""
    return cache.folder(env) / "toolchains" / f"{part.name}-{platform.machine()}"


def cached(env: Mapping[str, str]) -> frozenset[Part]:
    return frozenset(part for part in KNOWN if os.path.isdir(folder(part, env)))
