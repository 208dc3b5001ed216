"""Reads which device code a binary holds, from the entry headers alone."""

import os
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from gridkit.errors import Finding, FindingError
from gridkit.toolchain.arch import Arch, format_list
from gridkit.toolchain.releases import Version

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<IHHQ")  # magic, version, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and payload size, ISA, arch, flags
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {"a": 0x100000, "f": 0x200000}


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


def _container(file: IO[bytes], at: int, end: int) -> Container:
    cubins, ptx = set(), set()
    while at < end:
        kind, header, payload, minor, major, number, flags = _unpack(file, _ENTRY, at, end)
        if header < _ENTRY.size or at + header + payload > end:
            raise ValueError(f"the entry at byte {at} does not fit in its container")
        suffix = next((name for name, flag in _SUFFIX_FLAGS.items() if flags & flag), "")
        if kind == _CUBIN:
            cubins.add(Arch.from_number(number, suffix))
        elif kind == _PTX:
            ptx.add(Ptx(Arch.from_number(number, suffix), Version(major, minor)))
        at += header + payload
    return Container(frozenset(cubins), frozenset(ptx))


def containers(file: IO[bytes], at: int, end: int) -> Iterator[Container]:
    """Raises ValueError where the bytes are not containers with zeros between them."""
    while at < end:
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
        yield _container(file, at + header, at + header + size)
        at += header + size


def read(path: Path) -> DeviceCode:
    try:
        with open(path, "rb") as file:
            section = ELFFile(file).get_section_by_name(".nv_fatbin")
            start, size = (section["sh_offset"], section["sh_size"]) if section else (0, 0)
            if start + size > os.path.getsize(path):
                raise ValueError("the device code is cut short")
            return DeviceCode(Counter(containers(file, start, start + size)))
    except (OSError, ValueError, ELFError) as error:
        message = f"the file is truncated or damaged: {error}."
        finding = Finding("unreadable", "error", str(path), message, "Install it again.")
        raise FindingError(finding) from error
