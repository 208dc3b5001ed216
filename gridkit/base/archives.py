"""Reads zip files that may be damaged or hostile, in bounded memory."""

import contextlib
import gzip
import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

# RuntimeError is zipfile's for a password, and for a method of compression that it lacks.
DAMAGE = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

_MOST_MEMBERS = 200_000
_LARGEST_INDEX = 32 << 20
_INDEX_ENTRY = b"PK\x01\x02"  # Each member's entry in the index starts with this.


class _BoundedArchive(io.BufferedReader):
    """Refuses a huge index, which zipfile would read in one go and turn into objects.

    Members are read in small blocks, so they never come near these limits.
    """

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _LARGEST_INDEX:
            raise zipfile.BadZipFile("its index is too large")
        data = super().read(size)
        if data.count(_INDEX_ENTRY) > _MOST_MEMBERS:
            raise zipfile.BadZipFile("its index is too large")
        return data


@contextlib.contextmanager
def opened(file: Any) -> Iterator[zipfile.ZipFile]:
    """It closes the binary `file` at the end."""
    with _BoundedArchive(file) as bounded, zipfile.ZipFile(bounded) as archive:
        yield archive


def is_bounded(member: zipfile.ZipInfo) -> bool:
    """zipfile unpacks the other methods without a bound on memory."""
    return member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def extract(wheel: zipfile.ZipFile, member: zipfile.ZipInfo, folder: Path, room: int) -> Path:
    inside = PurePosixPath(member.filename)
    if inside.is_absolute() or ".." in inside.parts:
        raise zipfile.BadZipFile("its name leads out of the archive")
    if not is_bounded(member):
        raise zipfile.BadZipFile("it is not compressed as wheels are")
    if member.file_size > room:
        raise zipfile.BadZipFile(f"it would unpack to {member.file_size:,} bytes")
    (folder / inside).parent.mkdir(parents=True, exist_ok=True)
    with wheel.open(member) as source, open(folder / inside, "wb") as copy:
        shutil.copyfileobj(source, copy)
    return folder / inside
