"""Reads and writes the options with which nvcc is told its architectures."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gridkit.system.binary import coverage
from gridkit.system.machine.arch import Arch, Target, gencode_flag

OPTIONS = "-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code"
_OPTION = re.compile(rf"\s*(?P<name>{OPTIONS})(?:[=\s](?P<value>.+))?")
_NAME = re.compile(r"(sm|lto|compute)_(\d{2,3})([af]?)")


class Output(NamedTuple):
    """One thing that nvcc makes."""

    virtual: Arch  # What the source is compiled for, and so its __CUDA_ARCH__.
    cubin: Arch | None  # None: the PTX is kept.

    @property
    def arch(self) -> Arch:
        return self.cubin or self.virtual

    @property
    def flag(self) -> str:
        return gencode_flag(self.virtual, self.cubin)

    def runs_on(self, gpu: Arch) -> bool:
        return (coverage.cubin_runs if self.cubin else coverage.ptx_fits)(self.arch, gpu)


def outputs_for(target: Target, virtual: Arch | None = None) -> list[Output]:
    virtual = virtual or target.arch
    return [Output(virtual, target.arch), *[Output(virtual, None)] * target.ptx]


def split(flags: Iterable[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The names and values of those options, and the other flags."""
    options, others, words = [], [], iter(flags)
    for word in words:
        if option := _OPTION.fullmatch(str(word)):
            options.append((option["name"], option["value"] or next(words, "")))
        else:
            others.append(word)
    return options, others


def _named(text: str) -> list[tuple[str, Arch]]:
    found = _NAME.findall(text)
    return [(kind, Arch.from_number(int(number), suffix)) for kind, number, suffix in found]


def _pair(arch: str, code: str) -> list[Output]:
    """Words such as `native` and `all` fix no architecture, and give nothing."""
    outputs = []
    for kind, virtual in _named(arch)[-1:]:
        implied = [(kind, virtual), ("compute", virtual)]
        for made, real in _named(code) or implied:
            outputs.append(Output(virtual, None if made == "compute" else real))
    return outputs


def outputs_of(options: Iterable[tuple[str, str]]) -> list[Output]:
    outputs, arch, code = [], "", ""
    for name, value in options:
        if name in ("-gencode", "--generate-code"):
            virtual = re.search(r"arch=(\w+)", value)
            outputs += _pair(virtual[1], value.replace(virtual[0], "")) if virtual else []
        elif name in ("-arch", "--gpu-architecture"):
            arch = value
        else:
            code += f",{value}"
    return list(dict.fromkeys([*outputs, *_pair(arch, code)]))
