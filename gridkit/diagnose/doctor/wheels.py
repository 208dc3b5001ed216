"""Unpacks the binaries of a wheel or an egg, and reads its metadata."""

import contextlib
import io
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gridkit.base.findings import Finding
from gridkit.system.binary.elf import unreadable

BINARY = re.compile(r".+\.(so(\.\d+)*|pyd)")

_MOST_MEMBERS = 200_000
_MOST_BINARIES = 2000
_LARGEST_INDEX = 32 << 20
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_METADATA_READ = 64 << 10  # The fields come before the description.
_INDEX_ENTRY = b"PK\x01\x02"  # Each member's entry in the index starts with this.
# Real binaries shrink to between a half and a twentieth.
_MOST_GROWTH = 100
_ALWAYS_FINE = 64 << 20
_NEVER_FINE = 16 << 30
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError)


class _BoundedArchive(io.BufferedReader):
    """Refuses a huge index, which zipfile would read in one go and turn into objects.

    Members are read in small blocks, so they never come near these limits.
    """

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _LARGEST_INDEX:
            raise ValueError("its index is too large")
        data = super().read(size)
        if data.count(_INDEX_ENTRY) > _MOST_MEMBERS:
            raise ValueError("its index is too large")
        return data


def _extract(wheel: zipfile.ZipFile, member: zipfile.ZipInfo, folder: Path, room: int) -> Path:
    inside = PurePosixPath(member.filename)
    if inside.is_absolute() or ".." in inside.parts:
        raise ValueError("its name leads out of the archive")
    # Other methods cannot be unpacked in bounded memory, and wheels do not use them.
    if member.compress_type not in _METHODS:
        raise ValueError("it is not compressed as wheels are")
    if member.file_size > room:
        raise ValueError(f"it would unpack to {member.file_size:,} bytes")
    (folder / inside).parent.mkdir(parents=True, exist_ok=True)
    with wheel.open(member) as source, open(folder / inside, "wb") as copy:
        shutil.copyfileobj(source, copy)
    return folder / inside


def unpack(archive: Path, folder: Path) -> Iterator[Path | Finding]:
    try:
        with _BoundedArchive(io.FileIO(str(archive))) as file, zipfile.ZipFile(file) as wheel:
            members = [m for m in wheel.infolist() if BINARY.fullmatch(m.filename)]
            if len(members) > _MOST_BINARIES:
                raise ValueError(f"it holds {len(members):,} binaries")
            room = min(_ALWAYS_FINE + _MOST_GROWTH * archive.stat().st_size, _NEVER_FINE)
            for member in members:
                try:
                    yield _extract(wheel, member, folder, room)
                    room -= member.file_size
                except _DAMAGE as error:
                    yield unreadable(archive / member.filename.lstrip("/"), error)
    except _DAMAGE as error:
        yield unreadable(archive, error)


def metadata(archive: Path) -> str:
    """Empty for a damaged archive, which `unpack` reports."""
    with (
        contextlib.suppress(*_DAMAGE),
        _BoundedArchive(io.FileIO(str(archive))) as file,
        zipfile.ZipFile(file) as wheel,
    ):
        for member in wheel.infolist():
            if _METADATA.fullmatch(member.filename) and member.compress_type in _METHODS:
                with wheel.open(member) as text:
                    return text.read(_METADATA_READ).decode(errors="replace")
    return ""
