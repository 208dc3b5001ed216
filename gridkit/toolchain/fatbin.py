"""Reads which device code a binary holds, from the entry headers alone."""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from gridkit.toolchain import elf
from gridkit.toolchain.arch import Arch, format_list
from gridkit.toolchain.releases import Version, cuda_of_ptx

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<IHHQ")  # magic, version, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and payload size, ISA, arch, flags
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {"a": 0x100000, "f": 0x200000}
# Ten times what the largest of NVIDIA's libraries has.
_MOST_STEPS, _LARGEST_ARCH = 200_000, 999
_LARGEST_BLANK = 4096
_SIGNATURE = re.compile(rb"Cuda compilation tools, release (\d\d)\.(\d)")


class Ptx(NamedTuple):
    arch: Arch
    isa: Version


@dataclass(frozen=True)
class Container:
    """The device code of one source file. The driver picks one entry of it."""

    cubins: frozenset[Arch]
    ptx: frozenset[Ptx] = frozenset()


@dataclass(frozen=True)
class DeviceCode:
    containers: Counter[Container]
    toolkit: Version | None = None  # What compiled it, where that can be told.

    @property
    def cubins(self) -> list[Arch]:
        return sorted({arch for container in self.containers for arch in container.cubins})

    @property
    def ptx(self) -> list[Arch]:
        return sorted({ptx.arch for container in self.containers for ptx in container.ptx})

    def __str__(self) -> str:
        cubins = f"cubins for {format_list(self.cubins)}" if self.cubins else "no cubins"
        return f"{cubins} and " + (f"PTX for {format_list(self.ptx)}" if self.ptx else "no PTX")

    def to_json(self) -> dict[str, Any]:
        return {"cubins": list(map(str, self.cubins)), "ptx": list(map(str, self.ptx))}


def _unpack(file: IO[bytes], layout: struct.Struct, at: int, end: int) -> tuple[int, ...]:
    file.seek(at)
    data = file.read(min(layout.size, end - at))
    if len(data) < layout.size:
        raise ValueError(f"a header at byte {at} is cut short")
    return layout.unpack(data)


def _step(steps: Iterator[int]) -> None:
    if next(steps, None) is None:
        raise ValueError("its device code has too many parts")


def _is_blank(file: IO[bytes], at: int, size: int) -> bool:
    """When nvcc links, it adds a cubin with nothing in it, for its default architecture."""
    if size > _LARGEST_BLANK:
        return False
    file.seek(at)
    cubin = file.read(size)
    return cubin.startswith(elf.MAGIC) and not re.search(
        rb"\.text\.|\.nv\.(global|constant)", cubin
    )


def _container(file: IO[bytes], at: int, end: int, steps: Iterator[int]) -> Container:
    cubins, ptx, blank = set(), set(), True
    while at < end:
        _step(steps)
        kind, header, payload, minor, major, number, flags = _unpack(file, _ENTRY, at, end)
        if header < _ENTRY.size or at + header + payload > end:
            raise ValueError(f"the entry at byte {at} does not fit in its container")
        if kind in (_CUBIN, _PTX) and not 10 <= number <= _LARGEST_ARCH:
            raise ValueError(f"the entry at byte {at} is for no architecture")
        suffix = next((name for name, flag in _SUFFIX_FLAGS.items() if flags & flag), "")
        if kind == _CUBIN:
            blank = blank and _is_blank(file, at + header, payload)
            cubins.add(Arch.from_number(number, suffix))
        elif kind == _PTX:
            ptx.add(Ptx(Arch.from_number(number, suffix), Version(major, minor)))
        at += header + payload
    if cubins and blank:
        return Container(frozenset())
    return Container(frozenset(cubins), frozenset(ptx))


def containers(file: IO[bytes], at: int, end: int) -> Iterator[Container]:
    """Raises ValueError where the bytes are not containers with zeros between them."""
    steps = iter(range(_MOST_STEPS))
    while at < end:
        _step(steps)
        file.seek(at)
        block = file.read(min(4096, end - at))
        if not block:
            raise ValueError("the device code is cut short")
        if padding := len(block) - len(block.lstrip(b"\0")):
            at += padding
            continue
        magic, _, header, size = _unpack(file, _CONTAINER, at, end)
        if magic != _MAGIC or header < _CONTAINER.size or at + header + size > end:
            raise ValueError(f"there is no valid container at byte {at}")
        container = _container(file, at + header, at + header + size, steps)
        # One without either has only code for linking, or belongs to a file without kernels.
        if container.cubins or container.ptx:
            yield container
        at += header + size


def of_file(binary: elf.Elf) -> DeviceCode:
    start, end = binary.span(".nv_fatbin")
    found = Counter(containers(binary.file, start, end))
    # Cubins of CUDA 13 name their compiler, unless they are compressed. PTX has its own version.
    binary.file.seek(start)
    signature = _SIGNATURE.search(binary.file.read(min(end - start, 1 << 20)))
    from_ptx = max((cuda_of_ptx(p.isa) for container in found for p in container.ptx), default=None)
    return DeviceCode(
        found, Version(int(signature[1]), int(signature[2])) if signature else from_ptx
    )


def read(path: Path) -> DeviceCode:
    with elf.opened(path) as binary:
        return of_file(binary)
