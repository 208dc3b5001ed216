"""What each CUDA release can do, for advice about toolkits and drivers that are not installed."""

from dataclasses import dataclass
from typing import NamedTuple

import packaging.version

from gridkit.system.machine.arch import Arch, archs


class Version(NamedTuple):
    major: int
    minor: int

    @staticmethod
    def from_cuda(number: int) -> "Version":
        """From the form that the driver and the runtime report, such as 12040."""
        return Version(number // 1000, number % 1000 // 10)

    @staticmethod
    def parse(text: str) -> "Version":
        parsed = packaging.version.Version(text)
        return Version(parsed.major, parsed.minor)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Release:
    version: Version
    archs: frozenset[Arch]
    newest_gcc: int
    driver: str  # The first driver that compiles this release's PTX.


_TURING_TO_HOPPER = archs(75, 80, 86, 87, 89, 90)
_CUDA_12 = archs(50, 52, 53, 60, 61, 62, 70, 72) | _TURING_TO_HOPPER
_CUDA_13 = _TURING_TO_HOPPER | archs(88, 100, 103, 110, 120, 121)

RELEASES = (
    Release(Version(11, 8), _CUDA_12 | archs(35, 37), 11, "520.61"),
    Release(Version(12, 0), _CUDA_12, 12, "525.60"),
    Release(Version(12, 1), _CUDA_12, 12, "530.30"),
    Release(Version(12, 2), _CUDA_12, 12, "535.54"),
    Release(Version(12, 3), _CUDA_12, 12, "545.23"),
    Release(Version(12, 4), _CUDA_12, 13, "550.54"),
    Release(Version(12, 5), _CUDA_12, 13, "555.42"),
    Release(Version(12, 6), _CUDA_12, 13, "560.28"),
    Release(Version(12, 8), _CUDA_12 | archs(100, 101, 120), 14, "570.26"),
    Release(Version(12, 9), _CUDA_12 | archs(100, 101, 103, 120, 121), 14, "575.51"),
    Release(Version(13, 0), _CUDA_13, 15, "580.65"),
    Release(Version(13, 1), _CUDA_13, 15, "590.44"),
    Release(Version(13, 2), _CUDA_13, 15, "595.45"),
    Release(Version(13, 3), _CUDA_13, 15, "610.43"),
    Release(Version(13, 4), _CUDA_13 | archs(107), 16, "615"),
)
KNOWN_ARCHS = frozenset(arch for release in RELEASES for arch in release.archs)
TEGRA = archs(53, 62, 72, 87, 101)
OLDEST_SUPPORTED = RELEASES[0].version
FIRST_ON_PYPI = Version(13, 0)

# A runtime and its cubins work on every driver of the same major version, and on later ones.
_FIRST_DRIVER = {11: "450", 12: "525", 13: "580"}
# The newest CUDA of each driver branch that is not in RELEASES.
_OLDER_DRIVERS = {
    410: Version(10, 0),
    418: Version(10, 1),
    440: Version(10, 2),
    450: Version(11, 0),
    455: Version(11, 1),
    460: Version(11, 2),
    465: Version(11, 3),
    470: Version(11, 4),
    495: Version(11, 5),
    510: Version(11, 6),
    515: Version(11, 7),
    565: Version(12, 7),
}
_OLDER_ARCHS = {
    Arch(7, 5): Version(10, 0),
    Arch(8, 0): Version(11, 0),
    Arch(8, 6): Version(11, 1),
    Arch(8, 7): Version(11, 4),
}
_SUFFIX_SINCE = {"": Version(0, 0), "a": Version(12, 0), "f": Version(12, 9)}
_PTX_OUT_OF_STEP = {(8, 6): Version(12, 7), (8, 7): Version(12, 8), (8, 8): Version(12, 9)}


def can_build(version: Version, buildable: frozenset[Arch], arch: Arch) -> bool:
    return arch.base in buildable and version >= _SUFFIX_SINCE[arch.suffix]


def driver_for_runtime(version: Version) -> str:
    return _FIRST_DRIVER.get(version.major, f"one for CUDA {version.major}")


def driver_for_ptx(version: Version) -> str:
    return next((r.driver for r in RELEASES if r.version >= version), f"one for CUDA {version}")


def cuda_of_driver(branch: int) -> Version:
    """The newest CUDA that a driver supports, from the first number of its version."""
    firsts = _OLDER_DRIVERS | {Version.parse(r.driver).major: r.version for r in RELEASES}
    return max((cuda for first, cuda in firsts.items() if first <= branch), default=Version(9, 0))


def same_runtime(one: Version, other: Version) -> bool:
    """Whether code of one CUDA works beside the other. Before 11, minor versions broke that."""
    return one.major == other.major and (one.major >= 11 or one == other)


def first_cuda_for(arch: Arch) -> Version:
    """The oldest supported release stands in for one that is not known."""
    able = (release.version for release in RELEASES if arch.base in release.archs)
    return _OLDER_ARCHS.get(arch.base) or next(able, OLDEST_SUPPORTED)


def advice_for(arch: Arch) -> str:
    """What to do about an architecture that some nvcc cannot build."""
    able = [release.version for release in RELEASES if arch.base in release.archs]
    if not able:
        return (
            f"No CUDA from {OLDEST_SUPPORTED} to {RELEASES[-1].version} builds {arch}: take it "
            f"off the list."
        )
    if able[-1] < RELEASES[-1].version:
        return f"Take {arch} off the list. If you have such a GPU, use CUDA {able[-1]} or older."
    since = first_cuda_for(arch)
    if _SUFFIX_SINCE.get(arch.suffix, since) > since:
        return f"Use CUDA {_SUFFIX_SINCE[arch.suffix]} or later, or build for {arch.base}."
    cousins = (a for a in KNOWN_ARCHS - TEGRA if a.major == arch.major and a < arch.base)
    older = [cousin for cousin in cousins if first_cuda_for(cousin) < since]
    if older and arch.base not in TEGRA:
        return f"Use CUDA {since} or later, or build for {max(older)}, whose cubin runs on {arch}."
    return f"Use CUDA {since} or later, or build an older architecture with +PTX."


def cuda_of_ptx(isa: Version) -> Version:
    """The first CUDA version whose driver reads this version of PTX."""
    if isa.major == 6:
        return Version(9, isa.minor) if isa.minor < 3 else Version(10, isa.minor - 3)
    return _PTX_OUT_OF_STEP.get(isa, Version(isa.major + 4, isa.minor))


def pypi_requirement(version: Version) -> str:
    # With fewer extras, pip mixes parts of different versions.
    return f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={version}.*"


def how_to_get(version: Version) -> str:
    if version >= FIRST_ON_PYPI:
        return f"pip install '{pypi_requirement(version)}'"
    if version.major < 12:
        return f"install CUDA {version} from https://developer.nvidia.com/cuda-toolkit-archive"
    parts = "cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-static cuda-cudart-dev"
    return (
        f"conda create -p ~/cuda-{version} -c conda-forge {parts} cuda-version={version}"
        f" && export CUDA_HOME=~/cuda-{version}"
    )
