"""Unpacks the binaries of a wheel or an egg, and nothing else."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gridkit.errors import Finding
from gridkit.toolchain.elf import unreadable

SHARED_OBJECT = re.compile(r".+\.so(\.\d+)*")

_MOST_MEMBERS, _MOST_BINARIES, _LARGEST_INDEX = 200_000, 2000, 32 << 20
# Real binaries shrink to between a half and a twentieth.
_MOST_GROWTH, _ALWAYS_FINE = 100, 64 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError)


def _check_index(archive: Path) -> None:
    """zipfile reads the whole index into memory before it can be asked for its size."""
    with open(archive, "rb") as file:
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if end and (end[4] > _MOST_MEMBERS or end[5] > _LARGEST_INDEX):
        raise ValueError("its index is too large")


def _extract(wheel: zipfile.ZipFile, member: zipfile.ZipInfo, folder: Path, room: int) -> Path:
    inside = PurePosixPath(member.filename)
    if inside.is_absolute() or ".." in inside.parts:
        raise ValueError("its name leads out of the archive")
    # Other methods cannot be unpacked in bounded memory, and wheels do not use them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is not compressed as wheels are")
    if member.file_size > room:
        raise ValueError(f"it would unpack to {member.file_size:,} bytes")
    (folder / inside).parent.mkdir(parents=True, exist_ok=True)
    with wheel.open(member) as source, open(folder / inside, "wb") as copy:
        shutil.copyfileobj(source, copy)
    return folder / inside


def unpack(archive: Path, folder: Path) -> Iterator[Path | Finding]:
    try:
        _check_index(archive)
        with zipfile.ZipFile(archive) as wheel:
            members = [m for m in wheel.infolist() if SHARED_OBJECT.fullmatch(m.filename)]
            if len(members) > _MOST_BINARIES:
                raise ValueError(f"it holds {len(members):,} binaries")
            room = min(_ALWAYS_FINE + _MOST_GROWTH * archive.stat().st_size, 16 << 30)
            for member in members:
                try:
                    yield _extract(wheel, member, folder, room)
                    room -= member.file_size
                except _DAMAGE as error:
                    yield unreadable(archive / member.filename.lstrip("/"), error)
    except _DAMAGE as error:
        yield unreadable(archive, error)
