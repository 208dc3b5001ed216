"""Reads the tables of an ELF file within fixed bounds, whatever the file claims.

pyelftools supplies the layouts. Its own iterators take seconds on torch's symbol tables, and
follow a damaged count for as long as it says.
"""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from gridkit.base.findings import Code, Finding, FindingError

MAGIC = b"\x7fELF"

_LARGEST_TABLE = 48 << 20
_LONGEST_NAME = 8192
_MOST_ENTRIES = 4096  # Of the dynamic section, and of versions.
_MOST_SYMBOLS = 500_000
_MOST_LIBRARIES = 256  # That one file needs, and folders in which it looks for them.
_UNDEFINED = 0  # The section of a symbol that another file must define.
_GLOBAL = 1  # The binding of a symbol that is neither weak nor local.
_WEAK_VERSION = 2


@dataclass(frozen=True)
class Linkage:
    machine: str
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    versions_needed: tuple[tuple[str, str], ...] = ()  # Each with the library that must have it.
    versions_defined: frozenset[str] = frozenset()


def _folders(entries: list[str]) -> tuple[str, ...]:
    """The folders in the first RPATH or RUNPATH entry."""
    if not entries:
        return ()
    folders = [folder for folder in entries[0].split(":") if folder]
    return tuple(folders[:_MOST_LIBRARIES])


class _Strings:
    def __init__(self, table: bytes) -> None:
        self._table, self._budget = table, _LARGEST_TABLE

    def at(self, start: int) -> bytes:
        if start >= len(self._table):
            raise ValueError("a name lies outside its table")
        name = self._table[start : start + _LONGEST_NAME].partition(b"\0")[0]
        # Names may overlap, so a small table can spell out any amount of text.
        self._budget -= len(name)
        if self._budget < 0:
            raise ValueError("its names are too long")
        return name

    def text(self, start: int) -> str:
        return os.fsdecode(self.at(start))


class Elf:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._size = file, file.seek(0, os.SEEK_END)
        file.seek(0)
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(
                "it is no Linux binary or wheel at all (a log is for `gridkit explain`)"
            )
        elf = ELFFile(file)
        if elf["e_machine"] == "EM_CUDA":
            raise ValueError("it is a bare cubin, and only whole libraries and objects are read")
        self._structs, self._machine = elf.structs, f"{elf['e_machine']}, {elf.elfclass} bits"
        order = "<" if elf.little_endian else ">"
        # Of a symbol, this reads the name's offset, the binding and type, and the section.
        self._symbol = struct.Struct(order + ("IBxH16x" if elf.elfclass == 64 else "I8xBxH"))
        step, count = elf["e_shentsize"], elf.num_sections()
        if step != self._structs.Elf_Shdr.sizeof() or not 0 < count < 2**16:
            raise ValueError("it has no usable table of sections")
        table = self._read(elf["e_shoff"], step * count)
        self._sections = [self._parse("Shdr", table, n * step) for n in range(count)]
        names = _Strings(self._data(self._sections[elf.get_shstrndx()]))
        self._named = {names.at(section["sh_name"]): section for section in self._sections}

    def _check(self, start: int, size: int) -> None:
        if start + size > self._size:
            raise ValueError("a part of it lies beyond its end")

    def _read(self, start: int, size: int) -> bytes:
        self._check(start, size)
        if size > _LARGEST_TABLE:
            raise ValueError(f"it has a table of {size:,} bytes")
        self.file.seek(start)
        return self.file.read(size)

    def _data(self, section: Any) -> bytes:
        return self._read(section["sh_offset"], section["sh_size"])

    def _parse(self, kind: str, table: bytes, at: int) -> Any:
        layout = getattr(self._structs, f"Elf_{kind}")
        return layout.parse(table[at : at + layout.sizeof()])

    def _table(self, kind: str) -> tuple[bytes, _Strings]:
        for section in self._sections:
            if section["sh_type"] == kind:
                return self._data(section), _Strings(self._data(self._sections[section["sh_link"]]))
        return b"", _Strings(b"")

    def span(self, name: str) -> tuple[int, int]:
        """Where a section starts and ends. One that is missing is empty."""
        section = self._named.get(name.encode())
        if section is None or section["sh_type"] == "SHT_NOBITS":
            return 0, 0
        self._check(section["sh_offset"], section["sh_size"])
        return section["sh_offset"], section["sh_offset"] + section["sh_size"]

    def constants(self) -> bytes:
        """The start of the read-only data, where error messages are."""
        start, end = self.span(".rodata")
        return self._read(start, min(end - start, _LARGEST_TABLE // 4))

    def _chain(self, kind: str, table: bytes, at: int, link: str) -> Iterator[tuple[int, Any]]:
        """Walks a list in which each entry's field `link` is the distance to the next."""
        if not table:
            return
        while True:
            entry = self._parse(kind, table, at)
            yield at, entry
            if entry[link] == 0:
                return
            at += entry[link]

    def _versions_needed(self) -> Iterator[tuple[str, str]]:
        table, names = self._table("SHT_GNU_verneed")
        seen = 0
        for at, library in self._chain("Verneed", table, 0, "vn_next"):
            for _, version in self._chain("Vernaux", table, at + library["vn_aux"], "vna_next"):
                seen += 1
                if seen > _MOST_ENTRIES:
                    raise ValueError("its list of versions does not end")
                if not version["vna_flags"] & _WEAK_VERSION:
                    yield names.text(library["vn_file"]), names.text(version["vna_name"])

    def _versions_defined(self) -> Iterator[str]:
        table, names = self._table("SHT_GNU_verdef")
        for seen, (at, version) in enumerate(self._chain("Verdef", table, 0, "vd_next")):
            if seen > _MOST_ENTRIES:
                raise ValueError("its list of versions does not end")
            yield names.text(self._parse("Verdaux", table, at + version["vd_aux"])["vda_name"])

    def linkage(self) -> Linkage:
        table, names = self._table("SHT_DYNAMIC")
        step = self._structs.Elf_Dyn.sizeof()
        tags = ("DT_NEEDED", "DT_SONAME", "DT_RPATH", "DT_RUNPATH")
        found: dict[str, list[str]] = {tag: [] for tag in tags}
        for at in range(0, min(len(table), step * _MOST_ENTRIES), step):
            entry = self._parse("Dyn", table, at)
            if entry["d_tag"] == "DT_NULL":
                break
            if entry["d_tag"] in found:
                found[entry["d_tag"]].append(names.text(entry["d_val"]))
        needed, sonames = found["DT_NEEDED"], found["DT_SONAME"]
        if len(needed) > _MOST_LIBRARIES:
            raise ValueError(f"it needs {len(needed):,} libraries")
        return Linkage(
            machine=self._machine,
            soname=sonames[0] if sonames else None,
            needed=tuple(needed),
            rpath=_folders(found["DT_RPATH"]),
            runpath=_folders(found["DT_RUNPATH"]),
            versions_needed=tuple(self._versions_needed()),
            versions_defined=frozenset(self._versions_defined()),
        )

    def symbols(self, defined: bool) -> Iterator[bytes]:
        """What it exports, or else what it cannot load without."""
        table, names = self._table("SHT_DYNSYM")
        if len(table) > _MOST_SYMBOLS * self._symbol.size:
            raise ValueError("it has too many symbols")
        for name, info, section in self._symbol.iter_unpack(table):
            if defined:
                wanted = section != _UNDEFINED
            else:
                binding = info >> 4
                wanted = section == _UNDEFINED and binding == _GLOBAL
            if wanted:
                yield names.at(name)


def unreadable(subject: object, reason: object) -> Finding:
    message = f"the file is damaged, or not of a kind that can be read: {reason}."
    return Finding.error(
        Code.UNREADABLE,
        str(subject),
        message,
        "If it is damaged, get or build it again.",
    )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Elf]:
    """Turns damage that is met while reading into a FindingError."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file")
        with open(path, "rb") as file:
            yield Elf(file)
    except PermissionError:
        message, fix = "you may not read the file.", "Check its permissions."
        raise FindingError(Finding.error(Code.UNREADABLE, str(path), message, fix)) from None
    except (OSError, ValueError, OverflowError, LookupError, TypeError, struct.error) as error:
        raise FindingError(unreadable(path, error)) from error
    except (ELFError, ConstructError) as error:
        raise FindingError(unreadable(path, f"its ELF structure is invalid ({error})")) from error
