"""The files that a compiler will read, from the sources and the folders that it is given."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from gridkit.extensions.repairs.source import Source

# A folder with one of these belongs to CUDA, Python or the system.
_MARKS_OF_OTHERS = ("cuda_runtime.h", "cub/cub.cuh", "Python.h", "stdlib.h")


def _include_dirs_in(flag_lists: Iterable[list[str]]) -> list[str]:
    words = "\n".join(str(word) for flags in flag_lists for word in flags)
    return re.findall(r"^(?:-I|-isystem|-iquote|--include-path)[=\s]?(.+)", words, re.M)


def read(
    sources: Sequence[str],
    include_dirs: Sequence[str],
    flag_lists: Iterable[list[str]],
    torch_folder: Path,
) -> list[list[Source]]:
    """Each C++ or CUDA source, followed by the headers it includes other than the toolchain's."""
    named = [*include_dirs, *_include_dirs_in(flag_lists)]
    folders = [
        folder
        for folder in (Path(os.path.abspath(name)) for name in named)
        if not folder.is_relative_to(torch_folder)
        and not any(os.path.exists(folder / mark) for mark in _MARKS_OF_OTHERS)
    ]
    source_at = functools.cache(Source)

    @functools.cache
    def included_by(source: Source) -> list[Source]:
        found = []
        for include in source.includes():
            beside = [source.path.parent] if include[1].startswith('"') else []
            paths = (folder / include[2] for folder in (*beside, *folders))
            if path := next(filter(os.path.isfile, paths), None):
                found.append(source_at(_shortened(path)))
        return found

    def with_headers(unit: Source) -> list[Source]:
        files, seen = [unit], {unit}
        for source in files:
            new = [header for header in dict.fromkeys(included_by(source)) if header not in seen]
            seen.update(new)
            files += new
        return files

    paths = (_shortened(Path(name).absolute()) for name in sources if os.path.isfile(name))
    return [with_headers(source_at(path)) for path in paths if path.suffix != ".c"]


def _shortened(path: Path) -> Path:
    """Without "..", which after a link leads elsewhere than it seems to."""
    short = Path(os.path.normpath(path))
    return short if os.path.exists(short) and short.samefile(path) else path.resolve()
