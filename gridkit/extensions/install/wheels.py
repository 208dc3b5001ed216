"""Reads a wheel's list of files, and writes copies of it that hold gridkit's record."""

import importlib.metadata
import io
import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

from installer.records import Hash, RecordEntry
from installer.sources import WheelFile
from installer.utils import Scheme, construct_record_file, copyfileobj_with_hashing

from gridkit.system.python.installed import required_by
from gridkit.system.python.origin import FILE, Origin


def names(wheel: Path) -> list[str]:
    """As they will lie in site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        return [re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", name) for name in archive.namelist()]


def requirements(wheel: Path) -> list[str]:
    """Their names."""
    with zipfile.ZipFile(wheel) as archive:
        info = zipfile.Path(archive, f"{WheelFile(archive).dist_info_dir}/")
        return required_by(importlib.metadata.PathDistribution(info))


def _write(wheel: Path, origin: Origin | None, copy: Path) -> None:
    with zipfile.ZipFile(wheel) as old:
        info = WheelFile(old).dist_info_dir
        record, name = old.getinfo(f"{info}/RECORD"), f"{info}/{FILE}"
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
            digest, size = copyfileobj_with_hashing(io.BytesIO(content), io.BytesIO(), "sha256")
            row = RecordEntry(name, Hash("sha256", digest), size)
            added = construct_record_file([(Scheme("purelib"), row)])
            new.writestr(record, added.read() + old.read(record))


def put(wheel: Path, origin: Origin | None, folder: Path) -> Path:
    """An earlier wheel of that name stays until the new one is whole on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gridkit-", dir=folder) as scratch:
        draft = Path(scratch, wheel.name)
        _write(wheel, origin, draft)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())  # A network file system tells only now that it is full.
        return draft.replace(folder / wheel.name)
