"""Reads a wheel's list of files, and writes copies of it that hold gridkit's record."""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

from gridkit.system.python.installed import required_in
from gridkit.system.python.origin import FILE, Origin


def names(wheel: Path) -> list[str]:
    """As they will lie in site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        return [re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", name) for name in archive.namelist()]


def has_requirements(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
        return bool(required_in(archive.read(name).decode(errors="replace")))


def _with_row(record: bytes, name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow([name, f"sha256={digest}", len(content)])
    return text.getvalue() + record.decode()


def _write(wheel: Path, origin: Origin | None, copy: Path) -> None:
    with zipfile.ZipFile(wheel) as old:
        (record,) = (m for m in old.infolist() if re.fullmatch(r"[^/]+-info/RECORD", m.filename))
        name = record.filename.removesuffix("RECORD") + FILE
        if origin is None or name in old.namelist():
            shutil.copyfile(wheel, copy)
            return
        with zipfile.ZipFile(copy, "w") as new:
            for member in old.infolist():
                if member is not record:
                    with old.open(member) as source, new.open(member, "w") as written:
                        shutil.copyfileobj(source, written)
            entry, content = zipfile.ZipInfo(name, record.date_time), origin.dumps().encode()
            entry.external_attr = record.external_attr
            new.writestr(entry, content)
            new.writestr(record, _with_row(old.read(record), name, content))


def put(wheel: Path, origin: Origin | None, folder: Path) -> Path:
    """An earlier wheel of that name stays until the new one is whole on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gridkit-", dir=folder) as scratch:
        draft = Path(scratch, wheel.name)
        _write(wheel, origin, draft)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())  # A network file system tells only now that it is full.
        return draft.replace(folder / wheel.name)
