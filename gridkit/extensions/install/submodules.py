"""Git submodules that were not cloned with their repository."""

import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gridkit.base import process
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.base.masking import masked
from gridkit.extensions.install import sources
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.repairs.source import Tree

_SECONDS = 1800


def git(folder: Path, *words: str) -> process.Outcome:
    quiet = os.environ | {"GIT_TERMINAL_PROMPT": "0"}  # Nobody would see it ask for a password.
    return process.run(["git", "-C", str(folder), *words], _SECONDS, quiet)


@dataclass(frozen=True)
class Submodule:
    repository: Path
    path: Path
    url: str
    commit: str  # Empty if the repository is no clone, and so pins none.

    @property
    def requirement(self) -> str:
        """For pip, which takes no address in the form user@host:path."""
        url = re.sub(r"^([\w.-]+@[\w.-]+):(?!//)", r"ssh://\1/", self.url)
        url = Path(url).as_uri() if os.path.isabs(url) else url
        return f"git+{url}" + (f"@{self.commit}" if self.commit else "")

    def finding(self, why: str) -> Finding:
        message = f"this submodule was not cloned, and cannot be fetched: {why}"
        fix = f"Run: git -C {shlex.quote(str(self.repository))} submodule update --init --recursive"
        if not self.commit:
            fix = "Clone the repository with git clone --recursive. An archive holds no submodules."
        return Finding.error(Code.SOURCE_OR_HEADERS, str(self.path), message, fix)


def _address(repository: Path, url: str) -> str:
    """A relative one starts from the repository's own."""
    if not url.startswith(("./", "../")):
        return url
    origin = git(repository, "config", "--local", "--get", "remote.origin.url")
    base = origin.output.strip() if origin.ok else str(repository)
    start = re.match(r"\w+://[^/]*|[^/]*:|", base)
    assert start
    return start[0] + posixpath.normpath(posixpath.join(base[start.end() :], url))


def _declared(repository: Path) -> Iterator[tuple[Path, str]]:
    """Each one's folder and address."""
    if not os.path.isfile(repository / ".gitmodules"):
        return
    listed = git(repository, "config", "--file", ".gitmodules", "--null", "--list")
    settings = dict(entry.partition("\n")[::2] for entry in listed.output.split("\0"))
    for key, name in settings.items():
        path = Path(os.path.normpath(repository / name))
        if key.endswith(".path") and repository in path.parents:
            yield path, settings.get(key.removesuffix("path") + "url", "")


def missing(repository: Path) -> Iterator[Submodule]:
    """Also those of the submodules that are there."""
    for path, url in _declared(repository):
        if path.is_dir() and set(os.listdir(path)) - {".git"}:
            yield from missing(path)
            continue
        entry = git(repository, "ls-files", "--stage", "--", str(path))
        pinned = re.match(r"160000 (\w+)", entry.output)
        # A line that a clone's .gitmodules has kept of a removed submodule means nothing.
        if pinned or not os.path.exists(repository / ".git"):
            yield Submodule(
                repository, path, _address(repository, url), pinned[1] if pinned else ""
            )


def _fetch(submodule: Submodule, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    steps = (
        ("init", "--quiet"),
        ("remote", "add", "--", "origin", submodule.url),
        ("fetch", "--quiet", "--depth=1", "origin", submodule.commit or "HEAD"),
        ("checkout", "--quiet", "FETCH_HEAD"),
        ("submodule", "update", "--quiet", "--init", "--recursive"),
    )
    for words in steps:
        if not (outcome := git(folder, *words)).ok:
            raise FindingError(submodule.finding(masked(outcome.first_error)))


def fetch_needed(project: Path, copy: Path) -> list[Repair]:
    """Into the private copy, those that its build files or its includes name."""
    folders = (project, *project.parents)
    repository = next((f for f in folders if os.path.exists(f / ".git")), project)
    absent = list(missing(repository))
    if not absent:
        return []
    root = sources.root_of(copy)
    tree = Tree(copy, root)
    includes = (include[2] for source in tree.built for include in source.includes())
    words = set(re.findall(r"[\w+-]+(?:\.[\w+-]+)*", " ".join([tree.build_script, *includes])))
    repairs = []
    for submodule in absent:
        name = os.path.relpath(submodule.path, project)
        place = Path(os.path.normpath(copy / name))
        if submodule.path.name in words and place.is_relative_to(root):
            _fetch(submodule, sources.own(place, root))
            at = submodule.commit[:12] or "its newest commit, as nothing pins one"
            why = f"{name} was not cloned, so the private copy gets it at {at}."
            repairs.append(Repair("submodule", why))
    return repairs
