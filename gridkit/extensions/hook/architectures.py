"""Repair: architectures that a project fixes, in the environment or in flags, yield to the plan."""

import os
import re
from dataclasses import replace

from gridkit.extensions.repair import Repair
from gridkit.toolchain.arch import VARIABLE

REPAIR = Repair(
    "architectures",
    "the project fixes its own architectures, and those of the plan take their place.",
    ("setup.py",),
)
_OPTIONS = "-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code"
_OPTION = re.compile(rf"\s*(?:{_OPTIONS})(?:[=\s](?P<value>.+))?")
SIGN = re.compile(rf"""{VARIABLE}['"]\]\s*=[^=]|['"](?:{_OPTIONS})\b""")


def _take_out_options(flags: list[str]) -> list[str]:
    """Returns their values, such as "arch=compute_61,code=sm_61" or "native"."""
    kept, values, words = [], [], iter(flags)
    for word in words:
        if option := _OPTION.fullmatch(str(word)):
            values.append(option["value"] or next(words, ""))
        else:
            kept.append(word)
    flags[:] = kept
    return values


def _numbers(text: str) -> set[str]:
    """As "86" and "90a", from flags or from a list."""
    return set(re.findall(r"\d{2,3}[af]?", text.replace(".", "")))


def _keep_specific(number: str) -> None:
    """Code for 9.0a may use instructions that plain 9.0 lacks, so the suffix must stay."""
    plain = number.removesuffix("a")
    flags = os.environ.get("NVCC_APPEND_FLAGS", "")
    os.environ["NVCC_APPEND_FLAGS"] = re.sub(rf"_{plain}\b", f"_{number}", flags)
    entry = rf"\b{plain[:-1]}\.{plain[-1]}\b"
    os.environ[VARIABLE] = re.sub(entry, r"\g<0>a", os.environ[VARIABLE])


def follow_the_plan(flag_lists: list[list[str]], arch_list: str, planned: str) -> Repair | None:
    """`arch_list` is the plan's, and `planned` the part of it that torch was given."""
    fixed = [value for flags in flag_lists for value in _take_out_options(flags)]
    if os.environ.get(VARIABLE, "") != planned:
        fixed.append(os.environ.get(VARIABLE, ""))
        os.environ[VARIABLE] = planned
    theirs, ours = _numbers(" ".join(fixed)), _numbers(arch_list)
    specific = {number for number in theirs if number.removesuffix("a") in ours} - ours
    for number in specific:
        _keep_specific(number)
    if not fixed or {number.removesuffix("a") for number in theirs} == ours:
        return None
    listed = ", ".join(f"sm_{number}" for number in sorted(theirs, key=lambda n: (len(n), n)))
    why = f"the project fixes its architectures as {listed or fixed[0]}. It gets {arch_list}."
    return replace(REPAIR, why=why)
