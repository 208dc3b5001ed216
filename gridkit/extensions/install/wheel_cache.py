"""The wheels that have passed their checks, for the next install of the same."""

import contextlib
import json
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from gridkit.base import cache, environment
from gridkit.extensions.install.cache_key import Observer, digest
from gridkit.extensions.install.repair import Repair
from gridkit.toolchain import cache_contents

_KIND, _MANIFEST, _PATCH = "wheels", "manifest.json", "repairs.patch"
_VARIABLE = "GRIDKIT_WHEEL_CACHE_MB"


@dataclass(frozen=True)
class Told:
    """What a build has told of itself."""

    repairs: list[Repair]
    patch: bytes
    for_other_gpus: list[str]
    asked_for: list[str]  # Variables.
    read: list[str]  # Files, relative to the project.


def most_bytes() -> int:
    return (environment.count(os.environ, _VARIABLE) or 10_000) * 10**6


def _read(entry: Path, observer: Observer, folder: Path) -> tuple[Path, Told] | None:
    manifest = json.loads((entry / _MANIFEST).read_text())
    if any(observer.observe(fact) != value for fact, value in manifest["facts"].items()):
        return None
    # The copy is judged, as another process may be clearing the cache.
    wheel = Path(shutil.copy(entry / Path(manifest["wheel"]).name, folder))
    if digest(wheel.read_bytes()) != manifest["digest"]:
        raise ValueError("the wheel is damaged")
    repairs = [
        Repair(**each | {"files": tuple(each["files"])}) for each in manifest["told"]["repairs"]
    ]
    told = Told(**manifest["told"] | {"repairs": repairs, "patch": (entry / _PATCH).read_bytes()})
    with contextlib.suppress(OSError):  # A cache that is read-only still serves.
        entry.touch()
    return wheel, told


def find(key: str, observer: Observer, folder: Path) -> tuple[Path, Told] | None:
    """Copies the wheel into `folder`."""
    for entry in sorted((cache.folder() / _KIND).glob(f"{key}-*")):
        try:
            if found := _read(entry, observer, folder):
                return found
        except (OSError, ValueError, KeyError, TypeError):
            continue  # It is damaged, so the build takes its place.
    return None


def _make_room(most: int) -> None:
    """Those that were used longest ago go first."""
    shelf = cache.folder() / _KIND
    entries = sorted(cache_contents.entries(_KIND), key=lambda e: (shelf / e.name).stat().st_mtime)
    total = sum(entry.bytes for entry in entries)
    for entry in entries:
        if total > most:
            cache_contents.delete_unless_in_use(_KIND, shelf / entry.name)
            total -= entry.bytes


def keep(key: str, facts: dict[str, str], wheel: Path, told: Told) -> None:
    """Raises OSError. An entry appears whole or not at all."""
    shelf = cache.folder() / _KIND
    shelf.mkdir(parents=True, exist_ok=True)
    entry = shelf / f"{key}-{digest(facts)[:16]}"
    fields = {name: value for name, value in asdict(told).items() if name != "patch"}
    manifest = {"wheel": wheel.name, "digest": digest(wheel.read_bytes()), "told": fields}
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=shelf) as scratch:
        (draft := Path(scratch, "entry")).mkdir()
        shutil.copy(wheel, draft)
        (draft / _PATCH).write_bytes(told.patch)
        (draft / _MANIFEST).write_text(json.dumps(manifest | {"facts": facts}, indent=1))
        if entry.exists():
            cache_contents.delete_unless_in_use(_KIND, entry)
        draft.rename(entry)
    _make_room(most_bytes())
