"""The compatibility headers, and the small files that put them under other headers' names."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from gridkit.extensions.repairs.rule import OURS

_HEADERS = Path(__file__).parent / "headers"


def our_headers(wanted: Iterable[str]) -> dict[str, str]:
    """The text of each of ours among `wanted`, and of those that they include."""
    texts: dict[str, str] = {}
    waiting = [Path(name).name for name in wanted if name.startswith(f"{OURS}/")]
    while waiting:
        name = waiting.pop()
        if f"{OURS}/{name}" not in texts:
            text = texts[f"{OURS}/{name}"] = (_HEADERS / name).read_text()
            waiting += re.findall(r'#include "(.+)"', text)
    return texts


def stand_in(header: str, successor: str) -> str:
    """Gives way to a real one, which a folder later on the path may have."""
    return (
        f"#if __has_include_next(<{header}>)\n#include_next <{header}>\n"
        f"#else\n#include <{successor}>\n#endif\n"
    )


def write(folder: Path, texts: Mapping[str, str]) -> None:
    """Leaves what is there, since a newer file would make ninja compile its users again."""
    for name, text in texts.items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
