"""Repair: a C++ standard that is too old for torch's headers is raised to the one they need."""

import re
from collections.abc import Sequence
from pathlib import Path

from gridkit.extensions.repair import Repair

_YEARS = {"98": 1998, "0x": 2011, "1y": 2014, "1z": 2017, "2a": 2020, "2b": 2023, "2c": 2026}
_STANDARD = re.compile(r"\b(?:c|gnu)\+\+(\d\d|0x|1[yz]|2[abc])\b(?![./])")


def _year(name: str) -> int:
    return _YEARS.get(name) or 2000 + int(name)


def _year_of_torch(torch_folder: Path) -> int:
    """Its main header refuses to compile under an older one."""
    header = (torch_folder / "include/ATen/ATen.h").read_text(errors="replace")
    least = re.search(r"__cplusplus < (\d{4})", header)
    return int(least[1]) if least else 2017


def needed_by(text: str, torch_folder: Path) -> Repair | None:
    """The repair, if these flags or this setup.py name too old a standard."""
    year = _year_of_torch(torch_folder)
    old = [found[0] for found in _STANDARD.finditer(text) if _year(found[1]) < year]
    if not old:
        return None
    why = f"the project asks for {old[0]}, and gets the C++{year % 100} that this torch needs."
    return Repair("cxx_standard", why, ("setup.py",))


def raise_to_torchs(
    flag_lists: list[list[str]],
    torch_folder: Path,
    sources: Sequence[str] = (),
    include_dirs: Sequence[str] = (),
) -> Repair | None:
    year = _year_of_torch(torch_folder)

    def raised(found: re.Match[str]) -> str:
        dialect = found[0].removesuffix(found[1])
        return f"{dialect}{year % 100}" if _year(found[1]) < year else found[0]

    repair = needed_by(" ".join(str(word) for flags in flag_lists for word in flags), torch_folder)
    for flags in flag_lists:
        flags[:] = [_STANDARD.sub(raised, str(word)) for word in flags]
    return repair
