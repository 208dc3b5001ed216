"""The repairs as a patch, with which the project builds without gridkit."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from gridkit.extensions.repairs import overlay
from gridkit.extensions.repairs.rule import OURS
from gridkit.extensions.repairs.source import ENCODING, Source


def _lines(text: str) -> list[str]:
    """Unlike str.splitlines, which also splits at a form feed and at byte 0x85."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _label(side: str, name: str) -> str:
    # The tab tells `patch` where a name with spaces ends.
    return f"{side}/{os.fsencode(name).decode(ENCODING)}" + "\t" * (" " in name)


def _diff(name: str, old: str | None, new: str) -> str:
    """Without git's own header, under which `git apply` skips files when run in a subfolder."""
    before = "/dev/null" if old is None else _label("a", name)
    lines = difflib.unified_diff(_lines(old or ""), _lines(new), before, _label("b", name))
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _without_overlay(source: Source, project: Path, successors: Mapping[str, str]) -> str:
    """The text, including directly what the build found through the overlay."""
    text = source.text
    for include in reversed(source.includes()):
        header = successors.get(include[2], include[2])
        if header.startswith(f"{OURS}/"):
            spelled = f'"{os.path.relpath(project / header, source.path.parent)}"'
        else:
            spelled = include[1] if header == include[2] else f"<{header}>"
        text = text[: include.start(1)] + spelled + text[include.end(1) :]
    return text


def render(
    project: Path, originals: Mapping[Path, str], successors: Mapping[str, str], added: set[str]
) -> bytes:
    """`successors` has the stand-ins, and `added` the headers that edits have included."""
    if not originals:
        return b""
    # Neither git nor patch takes a name with "..".
    base = Path(os.path.commonpath([project, *originals]))
    parts = [] if base == project else [f"Apply this in {os.path.relpath(base, project)}\n\n"]
    for path, original in sorted(originals.items()):
        text = _without_overlay(Source(path), project, successors)
        parts.append(_diff(str(path.relative_to(base)), original, text))
    for name, text in sorted(overlay.our_headers([*successors.values(), *added]).items()):
        if not (project / name).exists():
            parts.append(_diff(str((project / name).relative_to(base)), None, text))
    return "".join(parts).encode(ENCODING)
