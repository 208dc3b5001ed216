"""The packages of each part, where its programs lie, and what is changed after unpacking."""

import platform
import re
from pathlib import Path

from gridkit.toolchain.parts import Cuda, Gcc, Headers, Part, Source

_CUDA_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-static", "cuda-cudart-dev", "cuda-cccl")
_GLIBC = "2.28"


def _triplet() -> str:
    return f"{platform.machine()}-conda-linux-gnu"


def packages(part: Part) -> list[str]:
    if isinstance(part, Cuda):
        return [*_CUDA_PACKAGES, f"cuda-version={part.version}"]
    if isinstance(part, Headers):
        return [f"{part.package}={part.version}"]
    subdir = "linux-" + platform.machine().replace("x86_64", "64")
    return [f"gxx_impl_{subdir}={part.major}", f"sysroot_{subdir}={_GLIBC}"]


def compiler(folder: Path) -> Path:
    return folder / "bin" / f"{_triplet()}-g++"


def nvcc(part: Cuda, folder: Path) -> Path:
    if part.source == Source.PYPI:
        return folder / f"nvidia/cu{part.version.major}/bin/nvcc"
    return folder / "bin/nvcc"


def _adapt_compiler(folder: Path) -> None:
    # conda's gcc writes its own folder into every binary as an rpath, and no binary may depend on
    # the cache. That rule also breaks on a space, and ties the compiler to one place.
    for specs in folder.glob("lib/gcc/*/*/specs"):
        text = re.sub(r"%\{!static:-rpath .*?/lib\}", "", specs.read_text())
        specs.unlink()  # It may be a hard link.
        specs.write_text(text)
    # Debian's pyconfig.h includes <x86_64-linux-gnu/python3.X/pyconfig.h>, outside the sysroot.
    multiarch = f"{platform.machine()}-linux-gnu"
    for headers in folder.glob(f"{_triplet()}/sysroot/usr/include"):
        (headers / multiarch).symlink_to(f"/usr/include/{multiarch}")


def _adapt_toolkit(folder: Path) -> None:
    # torch links with -L$CUDA_HOME/lib, where these would hide the compiler's own, older ones.
    for name in ("libstdc++.so", "libgcc_s.so", "libgomp.so"):
        (folder / "lib" / name).unlink(missing_ok=True)


def adapt(part: Part, folder: Path) -> None:
    if isinstance(part, Gcc):
        _adapt_compiler(folder)
    elif isinstance(part, Cuda):
        _adapt_toolkit(folder)
