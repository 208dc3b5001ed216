"""Whether a wheel or a binary was made for this Python, processor and system."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.utils import parse_wheel_filename

from gridkit.base.findings import Code
from gridkit.system.binary.elf import Linkage
from gridkit.system.machine.releases import Version
from gridkit.system.python.interpreter import Python

# The first bytes of a binary. Mach-O has some for 64 bits, for 32 and for several processors.
_SYSTEMS = {
    b"MZ": "Windows",
    b"\xcf\xfa\xed\xfe": "macOS",
    b"\xce\xfa\xed\xfe": "macOS",
    b"\xca\xfe\xba\xbe": "macOS",
}
_PROCESSORS = {"EM_386": "i686", "EM_PPC64": "ppc64le", "EM_S390": "s390x"}
_MODULE_TAG = re.compile(r"\w+(\.(?:abi3t?|(?:cpython|pypy|graalpy)[\w-]*)\.so)")
_CPYTHON_SUFFIX = re.compile(r"\.cpython-(\d)(\d+)([a-z]*)(?:-(\w+)-linux-(\w+))?")
_LINUX_TAG = re.compile(r"(many|musl)?linux(1|2010|2014|_\d+_\d+)?_(\w+)")
_GLIBC_OF_OLD_TAGS = {"1": "_2_5", "2010": "_2_12", "2014": "_2_17"}


@dataclass(frozen=True)
class Misfit:
    made_for: str
    found: str  # What there is in its place.
    code: Code = Code.PACKAGE_MISMATCH

    def __str__(self) -> str:
        return f"was built for {self.made_for}, and this is {self.found}."


def _python_name(version: object, flags: str) -> str:
    return f"free-threaded Python {version}" if "t" in flags else f"Python {version}"


def _abis(python: Python) -> list[str]:
    """As wheels name them, such as cp313t. A debug build has two, and PyPy none of this form."""
    matches = filter(None, map(_CPYTHON_SUFFIX.match, python.suffixes))
    return [f"cp{match[1]}{match[2]}{match[3]}" for match in matches]


def _is_free_threaded(python: Python) -> bool:
    return any("t" in abi for abi in _abis(python))


def _this_python(python: Python) -> str:
    return _python_name(python.version, "t" * _is_free_threaded(python))


def _this_libc(python: Python) -> str:
    return f"Linux with glibc {python.glibc}" if python.glibc else "Linux with musl"


def _accepted(python: Python) -> set[tuple[str, str]]:
    """The interpreter and the ABI of each tag that it takes. The platform is judged apart."""
    version, anywhere = tuple(python.version), ["any"]
    short = f"{python.version.major}{python.version.minor}"
    if abis := _abis(python):
        interpreter = f"cp{short}"
        own = tags.cpython_tags(version, abis, anywhere)
    else:
        # PyPy's suffix is like .pypy310-pp73-x86_64-linux-gnu.so, and its ABI then pypy310_pp73.
        interpreter = f"pp{short}"
        abis = ["_".join(suffix[1:].split("-")[:2]) for suffix in python.suffixes]
        own = tags.generic_tags(interpreter, abis, anywhere)
    every = [*own, *tags.compatible_tags(version, interpreter, anywhere)]
    return {(tag.interpreter, tag.abi) for tag in every}


def _python_of(tag: tags.Tag) -> str:
    parts = re.fullmatch(r"(cp|py|pp)(\d)(\d*)", tag.interpreter)
    if parts is None:
        return tag.interpreter
    version = ".".join(filter(None, parts.groups()[1:]))
    if parts[1] == "pp":
        return f"PyPy {version}"
    if tag.abi == "abi3":
        return f"the stable ABI of Python {version} and later"
    return _python_name(version, tag.abi)


def _platform_misfit(platform: str, python: Python) -> Misfit | None:
    if platform == "any":
        return None
    linux = _LINUX_TAG.fullmatch(platform)
    if linux is None:
        names = (("win", "Windows"), ("macosx", "macOS"))
        system = next((name for start, name in names if platform.startswith(start)), platform)
        return Misfit(system, "Linux")
    kind, release, processor = linux.groups()
    if processor != python.processor:
        return Misfit(processor, python.processor)
    if kind == "musl" and python.glibc:
        return Misfit("Linux with musl", _this_libc(python))
    if kind == "many" and release:
        needed = Version(*map(int, _GLIBC_OF_OLD_TAGS.get(release, release).split("_")[1:]))
        if python.glibc is None:
            return Misfit("Linux with glibc", _this_libc(python))
        if needed > python.glibc:
            return Misfit(f"glibc {needed} or later", _this_libc(python), Code.SYSTEM_LIBRARY)
    return None


def of_wheel(name: str, python: Python) -> Misfit | None:
    """By its file's name. One that was renamed is left to the judgement of its binaries."""
    try:
        offered = sorted(parse_wheel_filename(name)[3], key=str)
    except ValueError:
        return None
    platforms = [_platform_misfit(tag.platform, python) for tag in offered]
    of_platform = platforms[0] if all(platforms) else None
    accepted = _accepted(python)
    if any((tag.interpreter, tag.abi) in accepted for tag in offered):
        return of_platform
    made_for, found = _python_of(offered[0]), _this_python(python)
    if of_platform:
        return Misfit(f"{made_for} on {of_platform.made_for}", f"{found} on {of_platform.found}")
    return Misfit(made_for, found)


def other_system(path: Path) -> str | None:
    """The system that a binary is for, if that is not Linux."""
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return None
        with open(path, "rb") as file:
            start = file.read(4)
    except OSError:
        return None  # Whoever reads it next says why that fails.
    return next((name for magic, name in _SYSTEMS.items() if start.startswith(magic)), None)


def _processor(linkage: Linkage) -> str:
    machine = linkage.machine.partition(",")[0]
    return _PROCESSORS.get(machine, machine.removeprefix("EM_").lower())


def of_file_name(name: str, python: Python) -> Misfit | None:
    """Python imports a file only if the tag in its name is its own."""
    tagged = _MODULE_TAG.fullmatch(name)
    if tagged is None or not python.suffixes:
        return None
    suffix = tagged[1]
    # Free-threaded Python lists this suffix, though it cannot run such a module.
    if suffix == ".abi3.so" and _is_free_threaded(python):
        return Misfit("the stable ABI", _this_python(python))
    if suffix in python.suffixes:
        return None
    if parts := _CPYTHON_SUFFIX.match(suffix):
        made_for = _python_name(f"{parts[1]}.{parts[2]}", parts[3])
        if made_for != _this_python(python):
            return Misfit(made_for, _this_python(python))
    return Misfit(f"a Python that imports *{suffix}", f"one that imports *{python.suffixes[0]}")


def of_binary(
    name: str, linkage: Linkage, python: Python, program: Linkage | None
) -> Misfit | None:
    """For a Linux binary. `program` is the interpreter's own file."""
    if program and linkage.machine != program.machine:
        return Misfit(_processor(linkage), _processor(program))
    if python.glibc and any(needed.startswith("libc.musl-") for needed in linkage.needed):
        return Misfit("Linux with musl", _this_libc(python))
    if not python.glibc and "libc.so.6" in linkage.needed:
        return Misfit("Linux with glibc", _this_libc(python))
    return of_file_name(name, python)
