"""Unpacks the binaries of a wheel or an egg, and reads its metadata."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

from gridkit.base import archives
from gridkit.base.findings import Finding
from gridkit.system.binary.elf import unreadable

BINARY = re.compile(r".+\.(so(\.\d+)*|pyd)")

_MOST_BINARIES = 2000
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_METADATA_READ = 64 << 10  # The fields come before the description.
# Real binaries shrink to between a half and a twentieth.
_MOST_GROWTH = 100
_ALWAYS_FINE = 64 << 20
_NEVER_FINE = 16 << 30
_DAMAGE = (*archives.DAMAGE, OSError, ValueError)


def unpack(archive: Path, folder: Path) -> Iterator[Path | Finding]:
    try:
        with archives.opened(io.FileIO(archive)) as wheel:
            members = [m for m in wheel.infolist() if BINARY.fullmatch(m.filename)]
            if len(members) > _MOST_BINARIES:
                raise ValueError(f"it holds {len(members):,} binaries")
            room = min(_ALWAYS_FINE + _MOST_GROWTH * archive.stat().st_size, _NEVER_FINE)
            for member in members:
                try:
                    yield archives.extract(wheel, member, folder, room)
                    room -= member.file_size
                except _DAMAGE as error:
                    yield unreadable(archive / member.filename.lstrip("/"), error)
    except _DAMAGE as error:
        yield unreadable(archive, error)


def metadata(archive: Path) -> str:
    """Empty for a damaged archive, which `unpack` reports."""
    with contextlib.suppress(*_DAMAGE), archives.opened(io.FileIO(archive)) as wheel:
        for member in wheel.infolist():
            if _METADATA.fullmatch(member.filename) and archives.is_bounded(member):
                with wheel.open(member) as text:
                    return text.read(_METADATA_READ).decode(errors="replace")
    return ""
