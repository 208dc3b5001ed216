"""GPU architectures, and lists of them in the notation of TORCH_CUDA_ARCH_LIST."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.system.machine.torch_archs import NEWEST, TorchArchs

VARIABLE = "TORCH_CUDA_ARCH_LIST"


@dataclass(frozen=True, order=True)
class Arch:
    major: int
    minor: int
    suffix: str = ""  # "a": this capability only. "f": this family.

    @staticmethod
    def from_number(number: int, suffix: str = "") -> "Arch":
        return Arch(*divmod(number, 10), suffix)

    @property
    def base(self) -> "Arch":
        return Arch(self.major, self.minor)

    @property
    def number(self) -> str:
        """As nvcc writes it after `sm_`."""
        return f"{self.major}{self.minor}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"


@dataclass(frozen=True, order=True)
class Target:
    """A cubin for `arch`, and perhaps its PTX as well."""

    arch: Arch
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.arch}+PTX" if self.ptx else str(self.arch)


@dataclass(frozen=True)
class Request:
    """A parsed list. `All` can only be expanded once the toolkit is known."""

    targets: tuple[Target, ...]
    everything: bool = False
    everything_ptx: bool = False

    def expand(self, buildable: Iterable[Arch]) -> tuple[Target, ...]:
        if not self.everything:
            return merge(self.targets)
        added = with_ptx_on_newest(buildable) if self.everything_ptx else map(Target, buildable)
        return merge([*self.targets, *added])


# What these names mean to torch.utils.cpp_extension.
_NAMES = {name.lower(): meaning.split(";") for name, meaning in NEWEST.names.items()}
_ENTRY = re.compile(r"(?:([1-9]\d?)\.|(?:sm_?)?([1-9]\d?))(\d)([af]?)", re.ASCII)
_QUOTES = re.compile("[\"'\u2018\u2019\u201c\u201d\ufeff]")
_FIRST_MAJOR = {"": 3, "a": 9, "f": 10}


def archs(*numbers: int) -> frozenset[Arch]:
    return frozenset(map(Arch.from_number, numbers))


def torch_accepts(arch: Arch, builder: TorchArchs = NEWEST) -> bool:
    return str(arch) in builder.entries


def torch_reads(text: str, builder: TorchArchs = NEWEST) -> bool:
    """Whether torch's builder takes a list exactly as it is typed."""
    expanded = text.replace(" ", ";")
    for name, meaning in builder.names.items():
        expanded = expanded.replace(name, meaning)
    return all(entry.removesuffix("+PTX") in builder.entries for entry in expanded.split(";"))


def merge(targets: Iterable[Target]) -> tuple[Target, ...]:
    """Distinct entries in numeric order. Of two for one architecture, the one with PTX stays."""
    return tuple({target.arch: target for target in sorted(targets)}.values())


def with_ptx_on_newest(wanted: Iterable[Arch]) -> tuple[Target, ...]:
    ordered = sorted(set(wanted))
    return tuple(Target(arch, arch == ordered[-1]) for arch in ordered)


def gencode_flag(virtual: Arch, cubin: Arch | None) -> str:
    """Without a cubin, the PTX is kept."""
    code = f"sm_{cubin.number}" if cubin else f"compute_{virtual.number}"
    return f"-gencode=arch=compute_{virtual.number},code={code}"


def gencode_flags(targets: Iterable[Target]) -> list[str]:
    flags = []
    for target in targets:
        flags.append(gencode_flag(target.arch, target.arch))
        if target.ptx:
            flags.append(gencode_flag(target.arch, None))
    return flags


def format_list(entries: Iterable[Target | Arch]) -> str:
    return ";".join(map(str, entries))


def invalid_entry(entry: str, why: str, source: str = VARIABLE) -> Finding:
    return Finding.error(
        Code.ARCH_REQUEST,
        source,
        f"the entry {entry!r} {why}.",
        "Use entries such as 8.6, 86, sm_86, 9.0a, 12.0+PTX or Ampere, separated by ';'"
        + (f", or unset {VARIABLE} to build for the GPUs found." if source == VARIABLE else "."),
    )


def _parse_entry(typed: str, source: str) -> list[Target]:
    name = typed.lower().removesuffix("+ptx")
    ptx = name != typed.lower()
    if name in _NAMES:
        *older, newest = (t for part in _NAMES[name] for t in _parse_entry(part, source))
        return [*older, Target(newest.arch, newest.ptx or ptx)]
    match = _ENTRY.fullmatch(name)
    if not match:
        raise UsageError(invalid_entry(typed, "is not a GPU architecture", source))
    arch = Arch(int(match[1] or match[2]), int(match[3]), match[4])
    if arch.major < _FIRST_MAJOR[arch.suffix]:
        why = f"reads as {arch}, which does not exist"
        raise UsageError(invalid_entry(typed, why, source))
    return [Target(arch, ptx)]


def parse_list(text: str, source: str = VARIABLE) -> Request | None:
    """Reads a list as people type it. As for torch, a blank one or `native` asks for detection."""
    plain = _QUOTES.sub(" ", text).strip()
    if plain.lower() in ("", "native"):
        return None
    entries = [e for e in re.split(r"[;,\s]+", re.sub(r"\s*\+\s*", "+", plain)) if e]
    if not entries:
        raise UsageError(invalid_entry(text, "names no architecture", source))
    alls = {entry.lower() for entry in entries} & {"all", "all+ptx"}
    targets = [t for e in entries if e.lower() not in alls for t in _parse_entry(e, source)]
    return Request(merge(targets), everything=bool(alls), everything_ptx="all+ptx" in alls)
