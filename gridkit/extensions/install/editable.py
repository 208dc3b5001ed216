"""Makes a checked wheel editable: its binaries go into the checkout, where Python is sent."""

import contextlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.extensions.install import sources, wheels
from gridkit.extensions.install.cache_key import digest
from gridkit.system.python import commands, installed
from gridkit.system.python.origin import Origin

_IS_BINARY = re.compile(r".*\.so(\.\d+)*")
# For a package whose folder has another name.
_REDIRECT = """import importlib.util, sys
spec = importlib.util.spec_from_file_location(__name__, {init!r})
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
"""


@dataclass(frozen=True)
class Editable:
    wheel: Path  # It holds the metadata and the scripts, and no code.
    project: Path
    files: dict[Path, Path]  # What the checkout gets, and where each lies unpacked.

    @property
    def binaries(self) -> tuple[str, ...]:
        return tuple(str(path) for path in self.files if _IS_BINARY.fullmatch(path.name))

    @property
    def generated(self) -> dict[str, str]:
        others = {str(p): built for p, built in self.files.items() if str(p) not in self.binaries}
        return {place: digest(built.read_bytes()) for place, built in others.items()}


def _code_in(unpacked: Path) -> dict[str, Path]:
    """By its place in site-packages."""
    files = {str(p.relative_to(unpacked)): p for p in sorted(unpacked.rglob("*")) if p.is_file()}
    placed = {wheels.in_site(name): path for name, path in files.items()}
    others = re.compile(r"[^/]+\.(dist-info|data)/.*|(.*/)?__pycache__/.*")
    return {name: path for name, path in placed.items() if not others.fullmatch(name)}


def _home_of(top: str, code: dict[str, Path], checkout: list[Path], project: Path) -> Path:
    """The file or folder of the checkout that has most of a top-level name's Python files."""
    votes: Counter[Path] = Counter()
    for name, built in code.items():
        first, *rest = Path(name).parts
        for path in checkout if first == top and name.endswith(".py") else ():
            if path.parts[-max(len(rest), 1) :] == tuple(rest or [top]):
                votes[path.parents[len(rest) - 1] if rest else path] += (
                    path.read_bytes() == built.read_bytes()
                )
    ranked = sorted(+votes, key=lambda home: (-votes[home], home.name != top, len(home.parts)))
    return ranked[0] if ranked else project / top


def homes(unpacked: Path, project: Path) -> dict[str, Path]:
    code = _code_in(unpacked)
    names = {Path(name).name for name in code if name.endswith(".py")}
    checkout = [path for path in sources.files(project) if path.name in names and path.is_file()]
    tops = dict.fromkeys(Path(name).parts[0] for name in code)
    return {top: _home_of(top, code, checkout, project) for top in tops}


def plan(wheel: Path, unpacked: Path, project: Path, folder: Path, old: Origin | None) -> Editable:
    """Of the checkout's files, it replaces binaries, and what is as the install `old` left it."""
    at, files = homes(unpacked, project), {}
    for name, built in _code_in(unpacked).items():
        top, *rest = Path(name).parts
        place = at[top].joinpath(*rest)
        left = old and old.generated.get(str(place))
        is_ours = left and place.is_file() and left == digest(place.read_bytes())
        if _IS_BINARY.fullmatch(place.name) or not os.path.lexists(place) or is_ours:
            files[place] = built
    path = dict.fromkeys(home.parent for top, home in at.items() if home.name == top)
    pth = f"__editable__.{wheel.name.partition('-')[0]}.pth"
    added = {pth: "".join(f"{entry}\n" for entry in path)}
    for top, home in at.items():
        if home.name != top:
            added[f"{top}.py"] = _REDIRECT.format(init=str(home / "__init__.py"))
    return Editable(wheels.without_code(wheel, added, folder), project, files)


@contextlib.contextmanager
def placed(editable: Editable) -> Iterator[None]:
    """The files get their names only if the block ends well."""
    with contextlib.ExitStack() as drafts:
        ready = {}
        try:
            for place, built in editable.files.items():
                near = next(folder for folder in place.parents if folder.is_dir())
                scratch = tempfile.TemporaryDirectory(prefix=".gridkit-", dir=near)
                ready[place] = draft = Path(drafts.enter_context(scratch), place.name)
                draft.write_bytes(built.read_bytes())
        except OSError as error:
            message = f"the binaries cannot be put into the checkout: {error.strerror}."
            fix = "Make it writable, or leave out -e."
            finding = Finding.error(Code.BUILD_PROCESS, str(editable.project), message, fix)
            raise FindingError(finding) from None
        yield
        for place, draft in ready.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(place)  # A program that is running keeps the old one.


def mark(editable: Editable, sites: tuple[Path, ...]) -> None:
    """As pip does for its own editable installs, so that `pip list` and the doctor know."""
    if package := installed.packages(sites).get(parse_wheel_filename(editable.wheel.name)[0]):
        noted = {"url": editable.project.as_uri(), "dir_info": {"editable": True}}
        (package.info / "direct_url.json").write_text(json.dumps(noted))


def hidden_by_the_checkout(unpacked: Path, project: Path) -> list[Finding]:
    """After a plain install."""
    binaries = [Path(name) for name in _code_in(unpacked) if name.endswith(".so")]
    tops = {path.parts[0] for path in binaries if len(path.parts) > 1}
    hidden = sorted(top for top in tops if os.path.isfile(project / top / "__init__.py"))
    message = f"Python that starts there finds its own {', '.join(hidden)}, without the binaries."
    if not hidden:
        stems = "|".join(re.escape(path.name.partition(".")[0]) for path in binaries)
        beside = re.compile(rf"^\s*from (\.\s+import .*\b({stems})\b|\.({stems}) import)", re.M)
        texts = {path.name: path.read_text(errors="replace") for path in project.glob("*.py")}
        hidden = [name for name, text in texts.items() if binaries and beside.search(text)]
        message = f"{', '.join(hidden)} imports the binary from beside itself, where it is not."
    fix = f"To use it from the checkout: {commands.editable_install(str(project))}"
    return [Finding.note(Code.EXTENSION_MISSING, str(project), message, fix)] if hidden else []
