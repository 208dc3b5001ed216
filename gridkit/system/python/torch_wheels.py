"""The CUDA builds of torch that download.pytorch.org offers for Linux, and which one fits.

The facts are from the support matrices in torch's RELEASE.md, and from .ci/manywheel/build_cuda.sh.
PTX is left out: only some builds have it, and a build that is recommended should not need it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gridkit.system.binary import coverage
from gridkit.system.machine import releases
from gridkit.system.machine.arch import Arch, archs
from gridkit.system.machine.gpus import Machine
from gridkit.system.machine.releases import Version

INDEX = "https://download.pytorch.org/whl"
COMPANIONS = ("torchvision", "torchaudio")

_MAXWELL_TO_HOPPER = archs(50, 60, 70, 75, 80, 86, 90)
_TURING_ON = archs(75, 80, 86, 90, 100, 120)
_VOLTA_ON = _TURING_ON | archs(70)
_SINCE_2_12 = {"12.6": _MAXWELL_TO_HOPPER, "13.0": _TURING_ON, "13.2": _TURING_ON}


@dataclass(frozen=True)
class _Series:
    """A release of torch with its patch releases."""

    last: tuple[int, int, int]
    pythons: tuple[str, str]  # The oldest and the newest.
    cubins: dict[str, frozenset[Arch]]  # For each CUDA version, on x86_64.


_SERIES = (
    _Series(
        (2, 5, 1), ("3.9", "3.12"), dict.fromkeys(["11.8", "12.1", "12.4"], _MAXWELL_TO_HOPPER)
    ),
    _Series(
        (2, 6, 0), ("3.9", "3.13"), dict.fromkeys(["11.8", "12.4", "12.6"], _MAXWELL_TO_HOPPER)
    ),
    _Series(
        (2, 7, 1),
        ("3.9", "3.13"),
        {"11.8": _MAXWELL_TO_HOPPER, "12.6": _MAXWELL_TO_HOPPER, "12.8": _TURING_ON},
    ),
    _Series(
        (2, 8, 0),
        ("3.9", "3.13"),
        {"12.6": _MAXWELL_TO_HOPPER, "12.8": _VOLTA_ON, "12.9": _VOLTA_ON},
    ),
    _Series(
        (2, 9, 1),
        ("3.10", "3.14"),
        {"12.6": _MAXWELL_TO_HOPPER, "12.8": _VOLTA_ON, "13.0": _TURING_ON},
    ),
    _Series(
        (2, 10, 0),
        ("3.10", "3.14"),
        {"12.6": _MAXWELL_TO_HOPPER, "12.8": _VOLTA_ON, "13.0": _TURING_ON},
    ),
    _Series(
        (2, 11, 0),
        ("3.10", "3.14"),
        {"12.6": _MAXWELL_TO_HOPPER, "12.8": _TURING_ON, "13.0": _TURING_ON},
    ),
    _Series((2, 12, 1), ("3.10", "3.14"), _SINCE_2_12),
    _Series((2, 13, 0), ("3.10", "3.14"), _SINCE_2_12),
    _Series((2, 14, 1), ("3.10", "3.15"), _SINCE_2_12),
)
_FIRST_FOR_ARM = (2, 9, 0)  # Before it, only some CUDA versions had a build for aarch64.
_LAST_TORCHAUDIO = (2, 11, 0)  # It works with every later torch.
_TORCHVISION_AHEAD = 15  # torch 2.5.1 goes with torchvision 0.20.1.
_IRREGULAR: dict[tuple[int, ...], tuple[str, str]] = {
    (1, 11, 0): ("0.12.0", "0.11.0"),
    (1, 12, 0): ("0.13.0", "0.12.0"),
    (1, 12, 1): ("0.13.1", "0.12.1"),
    (1, 13, 0): ("0.14.0", "0.13.0"),
    (1, 13, 1): ("0.14.1", "0.13.1"),
    (2, 0, 0): ("0.15.1", "2.0.1"),
    (2, 0, 1): ("0.15.2", "2.0.2"),
}


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def companions_of(release: tuple[int, ...]) -> dict[str, str]:
    """The releases of torchvision and torchaudio that go with one of torch, if they are known."""
    if release in _IRREGULAR:
        return dict(zip(COMPANIONS, _IRREGULAR[release], strict=True))
    if len(release) != 3 or not (2, 1) <= release < (3,):
        return {}
    _, minor, patch = release
    return {
        "torchvision": _dotted((0, minor + _TORCHVISION_AHEAD, patch)),
        "torchaudio": _dotted(min(release, _LAST_TORCHAUDIO)),
    }


@dataclass(frozen=True)
class Wheel:
    release: tuple[int, int, int]
    cuda: Version
    cubins: frozenset[Arch]

    @property
    def tag(self) -> str:
        return f"cu{self.cuda.major}{self.cuda.minor}"

    @property
    def version(self) -> str:
        """As torch.__version__ has it."""
        return f"{_dotted(self.release)}+{self.tag}"

    @property
    def index(self) -> str:
        return f"{INDEX}/{self.tag}"

    @property
    def companions(self) -> dict[str, str]:
        """The versions of the packages that must be replaced together with torch."""
        return companions_of(self.release)

    def runs_on(self, machine: Machine) -> bool:
        if machine.cuda and machine.cuda.major < self.cuda.major:
            return False
        cuda = min(self.cuda, machine.cuda or self.cuda)
        return all(
            any(coverage.cubin_runs(cubin, gpu.capability, cuda) for cubin in self.cubins)
            for gpu in machine.gpus
        )


def _on_arm(cubins: frozenset[Arch], cuda: Version) -> frozenset[Arch]:
    thor = archs(110) if cuda.major >= 13 else archs()
    return cubins & archs(80, 90, 100, 120) | thor


def published(python: Version, processor: str) -> Iterator[Wheel]:
    for series in _SERIES:
        oldest, newest = map(Version.parse, series.pythons)
        if not oldest <= python <= newest:
            continue
        major, minor, last_patch = series.last
        for patch in range(last_patch + 1):
            for name, cubins in series.cubins.items():
                release, cuda = (major, minor, patch), Version.parse(name)
                if processor == "x86_64":
                    yield Wheel(release, cuda, cubins)
                elif processor == "aarch64" and release >= _FIRST_FOR_ARM:
                    yield Wheel(release, cuda, _on_arm(cubins, cuda))


def best(machine: Machine, python: Version, processor: str, installed: str = "") -> Wheel | None:
    """The build nearest to the `installed` one, other than itself, that runs on all the GPUs."""
    others = (wheel for wheel in published(python, processor) if wheel.version != installed)
    fitting = [wheel for wheel in others if wheel.runs_on(machine)]
    if not fitting:
        return None
    # torch compiles some kernels as it runs, which works only if its CUDA knows the GPU.
    needed = [releases.first_cuda_for(gpu.capability) for gpu in machine.gpus]
    fitting = [w for w in fitting if all(w.cuda >= cuda for cuda in needed)] or fitting

    release = _nearest({wheel.release for wheel in fitting}, installed)
    by_cuda = sorted((w for w in fitting if w.release == release), key=lambda wheel: wheel.cuda)
    within_driver = [wheel for wheel in by_cuda if machine.cuda and wheel.cuda <= machine.cuda]
    return within_driver[-1] if within_driver else by_cuda[0]


def _nearest(offered: set[tuple[int, int, int]], installed: str) -> tuple[int, int, int]:
    """The same release, or else the last patch of the next series, or else the newest."""
    numbers = tuple(map(int, re.findall(r"\d{1,9}", installed)[:3]))
    later = [release for release in offered if release >= numbers]
    if not numbers or not later:
        return max(offered)
    first = min(later)
    if first == numbers:
        return first
    return max(release for release in later if release[:2] == first[:2])
