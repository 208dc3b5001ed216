"""Reads which device code a binary holds.

nvcc puts device code into the ELF section `.nv_fatbin`, which is known as the fat binary. That
section is a row of containers, with zeros between them as padding. There is one container for
each source file. The manual calls it a part.

A container is a header followed by entries, one for each form in which the file was compiled. An
entry is a header followed by a payload. The payload is a cubin, which is machine code for one
architecture, or PTX, which the driver can compile for that architecture and for later ones. To
launch a kernel, the driver picks one entry from that kernel's container. So a binary runs in full
only if every container has an entry that fits the GPU. coverage.py decides which entries fit.

The headers give each entry's kind, architecture and size, so payloads, which may be compressed,
are never unpacked. They are looked at only to recognise a blank cubin and the compiler's version.
Every size is checked against what encloses it and the steps are counted, so that a damaged file
cannot make the reader run on.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from gridkit.system.binary import elf
from gridkit.system.machine.arch import Arch, format_list
from gridkit.system.machine.releases import Version, cuda_of_ptx

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<IHHQ")  # magic, version, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and payload size, ISA, arch, flags
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {"a": 0x100000, "f": 0x200000}
# Ten times what the largest of NVIDIA's libraries has.
_MOST_STEPS = 200_000
_LARGEST_ARCH = 999
_LARGEST_BLANK = 4096
_CODE_OR_DATA = re.compile(rb"\.text\.|\.nv\.(global|constant)")  # Names of a cubin's sections.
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
    containers: Counter[Container]  # How many source files have each combination of entries.
    toolkit: Version | None = None  # What compiled it, where that can be told.

    @property
    def cubins(self) -> list[Arch]:
        return sorted({arch for container in self.containers for arch in container.cubins})

    @property
    def ptx(self) -> list[Arch]:
        return sorted({ptx.arch for container in self.containers for ptx in container.ptx})

    def __str__(self) -> str:
        cubins = f"cubins for {format_list(self.cubins)}" if self.cubins else "no cubins"
        ptx = f"PTX for {format_list(self.ptx)}" if self.ptx else "no PTX"
        return f"{cubins} and {ptx}"

    def to_json(self) -> dict[str, Any]:
        return {"cubins": list(map(str, self.cubins)), "ptx": list(map(str, self.ptx))}


def _unpack(file: IO[bytes], layout: struct.Struct, at: int, end: int) -> tuple[int, ...]:
    file.seek(at)
    data = file.read(min(layout.size, end - at))
    if len(data) < layout.size:
        raise ValueError(f"a header at byte {at} is cut short")
    return layout.unpack(data)


class _Steps:
    """Counts the headers and the blocks of padding that were read."""

    def __init__(self) -> None:
        self._taken = 0

    def take(self) -> None:
        self._taken += 1
        if self._taken > _MOST_STEPS:
            raise ValueError("its device code has too many parts")


def _is_blank(file: IO[bytes], at: int, size: int) -> bool:
    """When nvcc links, it adds a cubin with nothing in it, for its default architecture."""
    if size > _LARGEST_BLANK:
        return False
    file.seek(at)
    cubin = file.read(size)
    return cubin.startswith(elf.MAGIC) and not _CODE_OR_DATA.search(cubin)


def _container(file: IO[bytes], at: int, end: int, steps: _Steps) -> Container:
    cubins, ptx, blank = set(), set(), True
    while at < end:
        steps.take()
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


def containers(file: IO[bytes], at: int, end: int) -> Iterator[tuple[tuple[int, int], Container]]:
    """Each after its start and its end.

    Raises ValueError where the bytes are not containers with zeros between them.
    """
    steps = _Steps()
    while at < end:
        steps.take()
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
            yield (at, at + header + size), container
        at += header + size


def _toolkit(file: IO[bytes], start: int, end: int, found: Counter[Container]) -> Version | None:
    # Cubins of CUDA 13 name their compiler, unless they are compressed.
    file.seek(start)
    signature = _SIGNATURE.search(file.read(min(end - start, 1 << 20)))
    if signature:
        return Version(int(signature[1]), int(signature[2]))
    # Each release of CUDA writes its own version of PTX.
    writers = [cuda_of_ptx(ptx.isa) for container in found for ptx in container.ptx]
    return max(writers, default=None)


def of_file(binary: elf.Elf) -> DeviceCode:
    start, end = binary.span(".nv_fatbin")
    found = Counter(container for _, container in containers(binary.file, start, end))
    return DeviceCode(found, _toolkit(binary.file, start, end, found))


def read(path: Path) -> DeviceCode:
    with elf.opened(path) as binary:
        return of_file(binary)


def places(path: Path) -> dict[tuple[int, int], Container]:
    with elf.opened(path) as binary:
        return dict(containers(binary.file, *binary.span(".nv_fatbin")))
