"""Writes into a wheel where it came from, in words that hold in any folder and may be shared."""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename

from gridkit.extensions import sources
from gridkit.extensions.order import Order
from gridkit.extensions.settings import Setup
from gridkit.toolchain.arch import format_list
from gridkit.toolchain.origin import FILE, Origin

# pip's options whose value is a path, unless it is a URL.
_SHORT_PATH_OPTIONS = ("-c", "-f", "-i", "-r", "-t")
_LONG_PATH_OPTIONS = (
    "--build-constraint",
    "--cache-dir",
    "--cert",
    "--client-cert",
    "--constraint",
    "--extra-index-url",
    "--find-links",
    "--index-url",
    "--log",
    "--prefix",
    "--requirement",
    "--root",
    "--src",
    "--target",
)
_URL = re.compile(r"[a-zA-Z][\w+.-]*://\S+")
# These choose what is downloaded. Any other part of a query may be a signature or a token.
_HARMLESS_QUERY = ("at", "download", "format", "id", "path", "raw", "ref", "sha", "version")
_COMMIT = re.compile(rb"Resolved \S+ to commit ([0-9a-f]{40,64})\b")


def _absolute(path: str) -> str:
    is_url = "://" in path or path.startswith("file:")
    return path if is_url or not path else str(Path(os.path.expanduser(path)).resolve())


def _takes_a_path(option: str) -> bool:
    # pip accepts the start of a long option. `--pre` is one of its own.
    is_long = option.startswith("--") and option not in ("--", "--pre")
    return option in _SHORT_PATH_OPTIONS or (
        is_long and any(name.startswith(option) for name in _LONG_PATH_OPTIONS)
    )


def _with_absolute_paths(arguments: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *arguments], arguments, strict=False):
        option, equals, value = word.partition("=")
        if _takes_a_path(before) or word.startswith(("./", "../")):
            yield _absolute(word)
        elif equals and option.startswith("--") and _takes_a_path(option):
            yield f"{option}={_absolute(value)}"
        elif word[:2] in _SHORT_PATH_OPTIONS:
            yield word[:2] + _absolute(word[2:])
        else:
            yield word


def _public_url(match: re.Match[str]) -> str:
    scheme, _, rest = match[0].partition("://")
    rest, hash_sign, fragment = rest.partition("#")
    rest, _, query = rest.partition("?")
    authority, slash, path = rest.partition("/")
    login, _, host = authority.rpartition("@")
    # Over HTTP, a token often takes the place of the user's name.
    if login and scheme.endswith("ssh"):
        host = f"{login.partition(':')[0]}@{host}"
    query = "&".join(part for part in query.split("&") if part.split("=")[0] in _HARMLESS_QUERY)
    return f"{scheme}://{host}{slash}{path}{'?' if query else ''}{query}{hash_sign}{fragment}"


def _without_secrets(words: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        if "://" in word:
            yield _URL.sub(_public_url, word)
        elif before == "--proxy":  # A proxy needs no scheme.
            yield word.rpartition("@")[2]
        else:
            yield re.sub(r"^--proxy=.*@", "--proxy=", word)


def _at_commit(target: str, log: Path | None) -> str:
    """A git URL with the commit that pip's log names, in the place of a branch or of nothing."""
    found = _URL.search(target)
    commit = _COMMIT.search(log.read_bytes()) if log else None
    if not (found and commit and found[0].startswith("git+")):
        return target
    address, hash_sign, fragment = found[0].partition("#")
    if "@" in urlsplit(address).path:
        address = address.rpartition("@")[0]
    return target.replace(found[0], f"{address}@{commit[1].decode()}{hash_sign}{fragment}")


def _source(target: str, wheel: Path, log: Path | None) -> str:
    if project := sources.local_project(target):
        return str(project.resolve())
    if os.path.isfile(os.path.expanduser(target)):
        return _absolute(target)
    try:
        requirement = Requirement(target)
    except InvalidRequirement:
        return _at_commit(target, log)
    if requirement.url:
        return _at_commit(target, log)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    # A local part, such as +cu130, comes from the build. The index does not know it.
    return f"{requirement.name}{extras}=={parse_wheel_filename(wheel.name)[1].public}"


def _origin(wheel: Path, order: Order, setup: Setup, log: Path | None) -> Origin:
    words = [_source(order.target, wheel, log), *_with_absolute_paths(order.pip_arguments)]
    public = list(_without_secrets(words))
    torch = setup.python.torch
    return Origin(
        source=public[0],
        pip_arguments=tuple(public[1:]),
        repair=order.repair,
        check_packages=order.check_packages,
        redacted=public != words,
        torch=torch.version if torch else "",
        cuda=str(torch.cuda) if torch and torch.cuda else "",
        arch_list=format_list(setup.plan.targets),
    )


def _with_row(record: bytes, name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow([name, f"sha256={digest}", len(content)])
    return text.getvalue() + record.decode()


def stamp(wheel: Path, order: Order, setup: Setup, log: Path | None = None) -> None:
    """`log` is what pip printed, which alone tells the commit of a git URL.

    A wheel that was given ready-made stays as it is: it was not built here.
    """
    if order.target.partition("#")[0].partition("?")[0].endswith(".whl"):
        return
    content = _origin(wheel, order, setup, log).dumps().encode()
    stamped = wheel.with_suffix(".stamped")
    with zipfile.ZipFile(wheel) as old:
        (record,) = (m for m in old.infolist() if re.fullmatch(r"[^/]+-info/RECORD", m.filename))
        name = record.filename.removesuffix("RECORD") + FILE
        if name in old.namelist():
            return
        with zipfile.ZipFile(stamped, "w") as new:
            for member in old.infolist():
                if member is not record:
                    with old.open(member) as source, new.open(member, "w") as copy:
                        shutil.copyfileobj(source, copy)
            entry = zipfile.ZipInfo(name, record.date_time)
            entry.external_attr = record.external_attr
            new.writestr(entry, content)
            new.writestr(record, _with_row(old.read(record), name, content))
    stamped.replace(wheel)
