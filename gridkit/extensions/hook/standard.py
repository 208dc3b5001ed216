"""Repair: a C++ standard that is too old for torch's headers is raised to the one they need."""

import re
from collections.abc import Sequence
from pathlib import Path

from gridkit.base.findings import FindingError
from gridkit.extensions.install.repair import Repair

_YEARS = {"98": 1998, "0x": 2011, "1y": 2014, "1z": 2017, "2a": 2020, "2b": 2023, "2c": 2026}
_STANDARD = re.compile(r"\b(?:c|gnu)\+\+(\d\d|0x|1[yz]|2[abc])\b(?![./])")


def _year(name: str) -> int:
    return _YEARS.get(name) or 2000 + int(name)


def year_of_torch(torch_folder: Path) -> int:
    """Its main header refuses to compile under an older one."""
    header = (torch_folder / "include/ATen/ATen.h").read_text(errors="replace")
    least = re.search(r"__cplusplus < (\d{4})", header)
    return int(least[1]) if least else 2017


def _year_of_builder(torch_folder: Path) -> int:
    """The standard that torch's builder adds to flags that name none."""
    builder = torch_folder / "utils/cpp_extension.py"
    text = builder.read_text(errors="replace") if builder.is_file() else ""
    return max(map(_year, re.findall(r"""['"]-std=c\+\+(\d\d)['"]""", text)), default=0)


def years_of(flag_texts: Sequence[str], torch_folder: Path) -> tuple[int, int]:
    """The oldest standard that the project may be written for, and the newest that it gets."""
    named = [[_year(name) for name in _STANDARD.findall(text)] for text in flag_texts]
    # Code that names none may date from torch 1.0, whose builder added C++11.
    written_for = min((year for years in named for year in years), default=2011)
    added = 0 if named and all(named) else _year_of_builder(torch_folder)
    return written_for, max(year_of_torch(torch_folder), added)


def _refuse_changed_calls(
    flag_lists: list[list[str]],
    torch_folder: Path,
    sources: Sequence[str],
    include_dirs: Sequence[str],
) -> None:
    # Here, because every Python under `gridkit env` imports this module as it starts.
    from gridkit.extensions.repairs.lookup import rivals, std_names, units

    years = years_of([" ".join(map(str, flags)) for flags in flag_lists], torch_folder)
    if functions := std_names.added_between(*years):
        read = units.read(sources, include_dirs, flag_lists, torch_folder)
        if found := rivals.find(read, functions):
            raise FindingError(*(rivalry.finding() for rivalry in found))


def needed_by(text: str, torch_folder: Path) -> Repair | None:
    """The repair, if these flags or this setup.py name too old a standard."""
    year = year_of_torch(torch_folder)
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
    """Raises FindingError if std may take a call from one of the project's own functions."""
    if sources:
        _refuse_changed_calls(flag_lists, torch_folder, sources, include_dirs)
    year = year_of_torch(torch_folder)

    def raised(found: re.Match[str]) -> str:
        dialect = found[0].removesuffix(found[1])
        return f"{dialect}{year % 100}" if _year(found[1]) < year else found[0]

    repair = needed_by(" ".join(str(word) for flags in flag_lists for word in flags), torch_folder)
    for flags in flag_lists:
        flags[:] = [_STANDARD.sub(raised, str(word)) for word in flags]
    return repair
