"""Reads a wheel's list of files, and writes copies of it that hold gridkit's record."""

import copy
import importlib.metadata
import io
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from installer.records import Hash, RecordEntry
from installer.sources import WheelFile
from installer.utils import Scheme, construct_record_file, copyfileobj_with_hashing
from packaging.requirements import InvalidRequirement, Requirement

from gridkit.system.python.installed import required_by
from gridkit.system.python.origin import FILE, Origin


def in_site(member: str) -> str:
    return re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member)


def names(wheel: Path) -> list[str]:
    """As they will lie in site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        return list(map(in_site, archive.namelist()))


def top_names(wheel: Path) -> set[str]:
    return {re.split(r"[/.]", name)[0] for name in names(wheel) if name.endswith((".py", ".so"))}


def imports(wheel: Path) -> set[str]:
    """The top-level names that its Python imports."""
    with zipfile.ZipFile(wheel) as archive:
        code = b"\n".join(archive.read(n) for n in archive.namelist() if n.endswith(".py"))
    return set(map(bytes.decode, re.findall(rb"(?m)^[ \t]*(?:from|import) +(\w+)", code)))


def _metadata(archive: zipfile.ZipFile) -> importlib.metadata.Distribution:
    info = zipfile.Path(archive, f"{WheelFile(archive).dist_info_dir}/")
    return importlib.metadata.PathDistribution(info)


def required(wheel: Path, extras: Iterable[str]) -> list[str]:
    """The dependencies that apply here, without their markers."""
    with zipfile.ZipFile(wheel) as archive:
        lines = _metadata(archive).requires or []
    found = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # Old wheels have specifiers such as >=1.*
            requirement = Requirement(re.split(r"[^\w.-]", line)[0])
        marker, requirement.marker = requirement.marker, None
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            found.append(str(requirement))
    return list(dict.fromkeys(found))


def requirements(wheel: Path) -> list[str]:
    """Their names."""
    with zipfile.ZipFile(wheel) as archive:
        return required_by(_metadata(archive))


def _row(name: str, content: bytes) -> tuple[Scheme, RecordEntry]:
    digest, size = copyfileobj_with_hashing(io.BytesIO(content), io.BytesIO(), "sha256")
    return Scheme("purelib"), RecordEntry(name, Hash("sha256", digest), size)


def without_code(wheel: Path, added: Mapping[str, str], folder: Path) -> Path:
    """A copy with its metadata, its scripts and the files `added`."""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(folder / wheel.name, "w") as new:
        record = f"{WheelFile(old).dist_info_dir}/RECORD"
        for member in old.infolist():
            is_kept = re.match(r"[^/]+\.(dist-info|data)/", in_site(member.filename))
            if is_kept and member.filename != record and not member.is_dir():
                new.writestr(copy.copy(member), old.read(member))
        for name, text in added.items():
            new.writestr(name, os.fsencode(text))
        rows = [_row(name, new.read(name)) for name in new.namelist()]
        rows.append((Scheme("purelib"), RecordEntry(record, None, None)))
        new.writestr(record, construct_record_file(rows).read())
    return folder / wheel.name


def _write(wheel: Path, origin: Origin | None, draft: Path) -> None:
    with zipfile.ZipFile(wheel) as old:
        info = WheelFile(old).dist_info_dir
        record, name = old.getinfo(f"{info}/RECORD"), f"{info}/{FILE}"
        if origin is None or name in old.namelist():
            shutil.copyfile(wheel, draft)
            return
        with zipfile.ZipFile(draft, "w") as new:
            for member in old.infolist():
                if member is not record:
                    with old.open(member) as source, new.open(member, "w") as written:
                        shutil.copyfileobj(source, written)
            entry, content = zipfile.ZipInfo(name, record.date_time), origin.dumps().encode()
            entry.external_attr = record.external_attr
            new.writestr(entry, content)
            added = construct_record_file([_row(name, content)])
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
