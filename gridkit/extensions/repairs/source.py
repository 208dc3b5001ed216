"""A project's C++ and CUDA files, as text that can be searched without being misled."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

UNITS = (".cu", ".cpp", ".cc", ".cxx", ".c++")
_HEADERS = (".h", ".hpp", ".hh", ".hxx", ".cuh", ".inl", ".inc", ".tpp", ".ipp")
# One character for each byte, so that any encoding and any line ending survive an edit.
ENCODING = "latin-1"
_MARK = "\xef\xbb\xbf"  # Compilers skip it, but only as a file's first bytes.

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"]([^>"\n]+)[>"])', re.M)
_NOT_CODE = re.compile(
    r"""(?P<include>\#[ \t]*include[ \t]*[<"][^>"\n]+[>"])
      | //(?:\\\r?\n|[^\n])* | /\*.*?\*/
      | \b(?:u8|[uUL])?R"(?P<mark>[^\s()\\]*)\(.*?\)(?P=mark)"
      | "(?:\\\r\n|\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'
    """,
    re.S | re.X,
)
_CONDITIONAL = re.compile(r"[ \t]*#[ \t]*(if|elif|endif)(.*)")
# Conditions on a version or a platform, under which old code may lie unused.
_MAY_BE_OFF = re.compile(
    r"VER|TORCH_?\d|OLD|LEGACY|__has_include|HIP|ROCM|WIN32|PARROTS|__cplusplus *[<>]|^\s*0\b"
)
_BUILD_FILES = re.compile(r".*(setup|build).*\.py|CMakeLists\.txt|Makefile|pyproject\.toml")
_LISTS_FOLDERS = re.compile(r"glob|walk\(|listdir|iterdir|wildcard", re.I)


def blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


class Source:
    """`code` and `live_code` have the length of `text`, so a position is the same in all three."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def text(self) -> str:
        return self.path.read_bytes().decode(ENCODING)

    @cached_property
    def code(self) -> str:
        """Without comments and strings."""
        text = self.text.removeprefix(_MARK).rjust(len(self.text))
        return _NOT_CODE.sub(lambda found: found["include"] or blank(found[0]), text)

    @cached_property
    def live_code(self) -> str:
        """Also without whatever stands under a test of a version or a platform."""
        lines: list[str] = []
        doubts: list[bool] = []
        for line in self.code.split("\n"):
            if directive := _CONDITIONAL.match(line):
                word, condition = directive.groups()
                is_guard = re.match(r"ndef\s+\w+_(H|CUH|HPP)_*\s*$", condition)
                doubt = not is_guard and bool(_MAY_BE_OFF.search(condition))
                if word == "if":
                    doubts.append(doubt)
                elif doubts and word == "elif":
                    doubts[-1] |= doubt
                elif doubts:
                    doubts.pop()
            lines.append(blank(line) if any(doubts) else line)
        return "\n".join(lines)

    @property
    def newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    def includes(self, only_live: bool = False) -> list[re.Match[str]]:
        """Group 2 is the header's name, and group 1 has its brackets or quotes too."""
        return list(_INCLUDE.finditer(self.live_code if only_live else self.code))

    def line_span(self, number: int) -> tuple[int, int]:
        lines = self.text.split("\n")[:number] or [""]
        end = len("\n".join(lines))
        return end - len(lines[-1]), end

    def line(self, number: int) -> str:
        return self.code[slice(*self.line_span(number))]

    def is_in_directive(self, position: int) -> bool:
        """Other than #define. There a name is tested, or is part of a file's name."""
        start = self.code.rfind("\n", 0, position) + 1
        return bool(re.match(r"\s*#\s*(?!define\b)\w", self.code[start:position]))

    def closing(self, opening: int) -> int | None:
        """The position of the bracket that closes the one at `opening`."""
        depth = 0
        for bracket in re.compile(r"[(\[{}\])]").finditer(self.code, opening):
            depth += 1 if bracket[0] in "([{" else -1
            if depth == 0:
                return bracket.start()
        return None

    def place_for_include(self) -> int:
        """Before the first include, so after any macros that configure the headers."""
        for include in self.includes()[:1]:
            before = self.code[: include.start()]
            starts_its_line = self.text[include.start() :].lstrip(" \t").startswith("#")
            if starts_its_line and not re.search(r"#\s*if|[{;]", before):
                return include.start()
        return len(self.text) - len(self.text.removeprefix(_MARK))

    def defines(self, name: str) -> bool:
        """As a macro, a type or a function. `name` is a pattern."""
        if not re.search(name, self.text):
            return False
        introduced = rf"(?:#\s*define|\bstruct|\bclass|\busing)\s+(?:{name})\b"
        typedef = rf"\btypedef\b[^;]*\b(?:{name})\s*;"
        function = rf"\w[\s*&]+(?:{name})\s*\([^;{{}}()]*\)(?:\s*(?:const|noexcept))*\s*\{{"
        return bool(re.search(f"{introduced}|{typedef}|{function}", self.code))


class Tree:
    """The files of a private copy at one moment. `root` also holds the folders around it."""

    def __init__(self, project: Path, root: Path) -> None:
        self.project, self.root = project, root
        self._sources: dict[Path, Source] = {}
        self._included: dict[Source, list[Source]] = {}
        self._paths = sorted(self._walk())
        self._by_name: dict[str, list[Path]] = {}
        for path in self._paths:
            self._by_name.setdefault(path.name, []).append(path)

    def _walk(self) -> Iterator[Path]:
        for folder, folders, names in os.walk(self.project):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (Path(folder, name) for name in names)

    def at(self, path: Path) -> Source | None:
        """None for what is no file of the copy."""
        # A link may lead back into the copy, as those in its build folder do.
        real, root = Path(os.path.realpath(path)), self.root.resolve()
        if real.is_relative_to(root):
            path = self.root / real.relative_to(root)
        path = Path(os.path.normpath(path))
        if not (path.is_relative_to(self.root) and os.path.isfile(path)):
            return None
        return self._sources.setdefault(path, Source(path)) if os.access(path, os.R_OK) else None

    def ending_in(self, name: str) -> list[Source]:
        tail = tuple(part for part in Path(name).parts if part != "..")
        paths = self._by_name.get(Path(name).name, [])
        return self._open(path for path in paths if path.parts[-len(tail) :] == tail)

    def _open(self, paths: Iterable[Path]) -> list[Source]:
        return [source for path in paths if (source := self.at(path))]

    def find(self, header: str, includer: Source) -> list[Source]:
        """The files that an include may mean. The project's search path is not known."""
        return self._open([includer.path.parent / header]) or self.ending_in(header)

    def with_includes(self, *sources: Source) -> list[Source]:
        found = dict.fromkeys(sources)
        waiting = list(found)
        while waiting:
            source = waiting.pop()
            if source not in self._included:
                names = [include[2] for include in source.includes()]
                self._included[source] = [s for name in names for s in self.find(name, source)]
            new = [header for header in self._included[source] if header not in found]
            found.update(dict.fromkeys(new))
            waiting += new
        return list(found)

    @cached_property
    def units(self) -> list[Source]:
        return self._open(path for path in self._paths if path.suffix in UNITS)

    @cached_property
    def build_script(self) -> str:
        """The text of setup.py and its like."""
        scripts = self._open(path for path in self._paths if _BUILD_FILES.fullmatch(path.name))
        return re.sub(r"(?m)^\s*#.*", "", "\n".join(source.text for source in scripts))

    @cached_property
    def built_units(self) -> list[Source]:
        """The units that the build files name, or all if they list folders."""
        script = self.build_script
        words = set(re.findall(r"[\w.+-]+", script))
        named = [unit for unit in self.units if unit.path.name in words]
        takes_all = not named or _LISTS_FOLDERS.search(script)
        reached = re.findall(r"""["'](\.\./[^"'\n]+)["']""", script)
        outside = self._open(
            self.project / name for name in reached if name.endswith(UNITS + _HEADERS)
        )
        return [*(self.units if takes_all else named), *outside]

    @cached_property
    def built(self) -> list[Source]:
        """Those with their headers."""
        return self.with_includes(*self.built_units)

    def defines(self, name: str) -> bool:
        return any(source.defines(name) for source in self.built)
