"""Says where a wheel came from, in words that hold in any folder."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename

from gridkit.base.masking import stripped
from gridkit.extensions.install import downloads, sources, switches
from gridkit.extensions.install.building import Built
from gridkit.extensions.install.order import Order
from gridkit.extensions.plan import Setup
from gridkit.system.machine.arch import format_list
from gridkit.system.python.origin import Origin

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
_HOST_OPTIONS = ("--proxy", "--trusted-host")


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


def _joined(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Each option that takes a place together with its value, and each other word alone."""
    words = iter(arguments)
    for word in words:
        takes_a_place = _takes_a_path(word) or word in _HOST_OPTIONS
        yield [word, next(words, "")] if takes_a_place else [word]


def _without_secrets(arguments: Sequence[str]) -> Iterator[str]:
    for words in _joined(arguments):
        # Only its option tells that a proxy without a scheme is an address.
        yield from stripped(" ".join(words)).split(" ", len(words) - 1)


def _source(target: str, wheel: Path, commit: str) -> str:
    if project := sources.local_project(target):
        return str(project.resolve())
    if os.path.isfile(os.path.expanduser(target)):
        return _absolute(target)
    try:
        requirement = Requirement(target)
    except InvalidRequirement:
        return downloads.at_commit(target, commit)
    if requirement.url:
        return downloads.at_commit(target, commit)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    # A local part, such as +cu130, comes from the build. The index does not know it.
    return f"{requirement.name}{extras}=={parse_wheel_filename(wheel.name)[1].public}"


def is_ready_made(target: str) -> bool:
    """Such a wheel gets no record: it was not built here."""
    return target.partition("#")[0].partition("?")[0].endswith(".whl")


def describe(built: Built, order: Order, setup: Setup) -> Origin:
    """The record for this environment, which holds no secret."""
    assert built.wheel
    source = _source(order.target, built.wheel, built.commit)
    given = tuple(_with_absolute_paths(order.pip_arguments))
    arguments = tuple(_without_secrets(given))
    stored = {n: value for n, value in built.switches.items() if switches.may_be_stored(n, value)}
    torch = setup.python.torch
    return Origin(
        source=stripped(source),
        pip_arguments=arguments,
        repair=order.repair,
        check_packages=order.check_packages,
        redacted=(stripped(source), arguments) != (source, given),
        torch=torch.version if torch else "",
        cuda=str(torch.cuda) if torch and torch.cuda else "",
        arch_list=format_list(setup.targets),
        allow_partial=order.allow_partial,
        switches=stored,
        withheld=tuple(sorted(built.switches.keys() - stored.keys())),
        fingerprint=built.fingerprint,
        other_inputs=built.other_inputs,
    )


def for_sharing(origin: Origin) -> Origin:
    """The record for a kept wheel. An index's address may itself be the secret."""
    arguments, withheld = [], []
    for words in _joined(origin.pip_arguments):
        option = words[0].partition("=")[0] if words[0].startswith("--") else words[0][:2]
        if option in _HOST_OPTIONS or "://" in words[-1]:
            withheld.append(option)
        else:
            arguments += words
    shared = {n: value for n, value in origin.switches.items() if switches.may_be_shared(value)}
    left_out = {*origin.withheld, *withheld, *(origin.switches.keys() - shared.keys())}
    return replace(
        origin, pip_arguments=tuple(arguments), switches=shared, withheld=tuple(sorted(left_out))
    )
