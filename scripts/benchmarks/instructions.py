"""Counts the instructions in the main loop of each CUDA convolution kernel. It needs no GPU.

A turn of that loop copies one stage and multiplies another. Every instruction in it is counted,
also those of branches that exclude each other. A count is not a time.
"""

import argparse
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ("csrc/sparse/conv_cuda.cu", "csrc/sparse/conv_gradient_cuda.cu")

# A kernel's name, type, width and direction, as the compiler spells them in a symbol.
_KERNEL = re.compile(r"\d((?:tensor|plain)_[a-z]+_kernel)I(?:NS_\d(\w+?)E|([fd]))Li(\d+)E(Lb1)?")
_TYPES = {"f": "float", "d": "double"}
_LABEL = re.compile(r"\.L_x_\d+")
_OPCODE = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?(\w+)")


def find_nvdisasm(nvcc: str) -> str | None:
    """In the toolkit, or from `pip install nvidia-cuda-nvdisasm`."""
    wheel = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
    folders = [str(Path(nvcc).parent), str(wheel), *os.get_exec_path()]
    return shutil.which("nvdisasm", path=os.pathsep.join(folders))


def _loops(listing: str) -> Iterator[Counter[str]]:
    """The opcodes between each label and a branch back to it."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        label = _LABEL.search(line)
        if instruction := _OPCODE.match(line):
            opcodes.append(instruction[1])
            if instruction[1] == "BRA" and label and label[0] in labels:
                yield Counter(opcodes[labels[label[0]] :])
        elif label:
            labels[label[0]] = len(opcodes)


def products(loop: Counter[str]) -> tuple[str, int]:
    """The instruction that does the loop's multiplications, and their number."""
    return next(((name, loop[name]) for name in ("HMMA", "DFMA", "FFMA") if loop[name]), ("", 0))


def main_loops(nvdisasm: str, cubin: Path) -> dict[tuple[str, str, int], Counter[str]]:
    """By the kernel's name, its type and its tile's width."""
    listing = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
    found = {}
    for section in re.split(r"\n\s*\.section\s+\.text\.", listing)[1:]:
        if kernel := _KERNEL.search(section.partition("\n")[0]):
            loops = [loop for loop in _loops(section) if loop["BAR"] and products(loop)[1]]
            name, dtype, letter, width, transposed = kernel.groups()
            name = f"{name}, transposed" if transposed else name
            found[name, dtype or _TYPES[letter], int(width)] = min(loops, key=Counter.total)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="80", help="as in sm_80 (default: %(default)s)")
    arch = parser.parse_args().arch.replace(".", "")
    nvcc = shutil.which("nvcc")
    if not nvcc or not (nvdisasm := find_nvdisasm(nvcc)):
        parser.error("this needs nvcc on PATH, and nvdisasm: pip install nvidia-cuda-nvdisasm")
    print(f"{'Kernel':<46}instructions  products  for each  share")
    for source in SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernels.cubin")
            flags = ["-std=c++17", "-O2", "-Icsrc", f"-arch=sm_{arch}", "-cubin"]
            if subprocess.run([nvcc, *flags, source, "-o", cubin], cwd=ROOT).returncode != 0:
                parser.exit(1)
            loops = main_loops(nvdisasm, cubin)
        for (kernel, dtype, width), loop in sorted(loops.items()):
            (opcode, count), total = products(loop), loop.total()
            name = f"{dtype:9}{width:3} {kernel}"
            print(
                f"{name:<46}{total:12}{count:5} {opcode}{total / count:10.1f}{count / total:7.0%}"
            )


if __name__ == "__main__":
    main()
