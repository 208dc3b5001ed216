"""The packages of an environment, and what each says of its source."""

import contextlib
import csv
import functools
import importlib.metadata
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from gridkit.system.python import origin
from gridkit.system.python.origin import Origin


def _stated(distribution: importlib.metadata.Distribution, field: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        # Some Pythons give None where there is no file.
        if metadata := distribution.metadata:
            return metadata.get_all(field) or []
    return []


def required_by(distribution: importlib.metadata.Distribution) -> list[str]:
    """The names of the dependencies, as they are written. Old wheels have invalid specifiers."""
    return re.findall(r"^[\w.-]+", "\n".join(_stated(distribution, "Requires-Dist")), re.M)


class Package:
    """`info` is a dist-info or an egg-info folder. What is damaged in it counts as absent."""

    def __init__(self, info: Path) -> None:
        self.info = info
        self._metadata = importlib.metadata.PathDistribution(info)
        self.name = canonicalize_name(info.stem.partition("-")[0])

    def _text(self, name: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            return self._metadata.read_text(name) or ""
        return ""

    @property
    def has_record(self) -> bool:
        return (self.info / origin.FILE).exists()

    def origin(self) -> Origin:
        """Raises ValueError if the record cannot be used."""
        return Origin.loads(self._text(origin.FILE))

    @functools.cached_property
    def files(self) -> list[str]:
        with contextlib.suppress(csv.Error):
            return [row[0] for row in csv.reader(self._text("RECORD").splitlines()) if row]
        return []

    @property
    def binaries(self) -> list[Path]:
        return [self.info.parent / name for name in self.files if name.endswith(".so")]

    def provides(self, module: str) -> bool:
        """Whether `import module` leads into this package."""
        starts = tuple(module.replace(".", "/") + ending for ending in "/.")
        listed = module in self._text("top_level.txt").split()
        return listed or any(name.startswith(starts) for name in self.files)

    @property
    def top_names(self) -> list[str]:
        """The top-level packages and modules that it installs."""
        code = (name for name in self.files if name.endswith((".py", ".so", ".pyd")))
        recorded = [re.split(r"[/.]", name)[0] for name in code if not name.startswith("__")]
        names = dict.fromkeys([*self._text("top_level.txt").split(), *recorded])
        return [name for name in names if name.isidentifier()]

    @property
    def metadata(self) -> str:
        return self._text("METADATA") or self._text("PKG-INFO")

    @property
    def version(self) -> str:
        return next(iter(_stated(self._metadata, "Version")), "").strip()

    @property
    def is_from_an_index(self) -> bool:
        """Only then does its name on the index mean this project, and not a stranger's."""
        by_pip = self._text("INSTALLER").strip() in ("pip", "uv")
        return by_pip and bool(self.version) and not self._direct_url

    @property
    def was_built_locally(self) -> bool:
        """PyPI takes no wheel with a plain Linux tag."""
        return bool(re.search(r"^Tag: .*-linux_", self._text("WHEEL"), re.MULTILINE))

    @property
    def pips_wheel(self) -> str | None:
        """The file or URL that pip noted, if it was given a wheel."""
        url = urlsplit(self._direct_url.get("url", ""))
        if not url.path.endswith(".whl"):
            return None
        return unquote(url.path) if url.scheme == "file" else str(url.geturl())

    @property
    def requires(self) -> set[str]:
        return set(map(canonicalize_name, required_by(self._metadata)))

    @functools.cached_property
    def _direct_url(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            stored = json.loads(self._text("direct_url.json"))
            return {
                "url": str(stored["url"]),
                "subdirectory": str(stored.get("subdirectory", "")),
                **stored.get("dir_info", {}),
                **stored.get("vcs_info", {}),
            }
        return {}

    @property
    def is_editable(self) -> bool:
        return bool(self._direct_url.get("editable"))

    @property
    def pips_source(self) -> str | None:
        """The folder, archive or URL that pip noted. It notes none for what came from an index."""
        noted = self._direct_url
        if not noted or urlsplit(noted["url"]).path.endswith(".whl"):
            return None
        source: str = noted["url"]
        if "vcs" in noted and "commit_id" in noted:
            source = f"{noted['vcs']}+{source}@{noted['commit_id']}"
        elif source.startswith("file:") and not noted["subdirectory"]:
            return unquote(urlsplit(source).path)
        return f"{source}#subdirectory={noted['subdirectory']}" if noted["subdirectory"] else source


def packages(sites: Sequence[Path]) -> dict[str, Package]:
    """By canonical name. Of several with one name, it has the one that Python finds first."""
    found: dict[str, Package] = {}
    for site in sites:
        for info in [*sorted(site.glob("*.dist-info")), *sorted(site.glob("*.egg-info"))]:
            if not info.name.startswith("~"):  # What an interrupted pip has moved aside.
                package = Package(info)
                found.setdefault(package.name, package)
    return found
