"""Reads a log of any size in pieces, and finds the lines that hold a keyword."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import webencodings

PIECE = 1 << 20
_LONGEST_LINE = 1 << 16
_REACH = 600  # Of a longer line, this much on each side of the keyword counts.

_ESCAPES = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)"
)
_PLAIN = {"\ufeff": "", "\u00a0": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
_PREFIX = re.compile(
    r"""(?: [\s>\ufffd]+                                     # indentation and quoting
      | \[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?:?  # times
      | \[(?:rank|default)\ ?\d+\]:? | \[\d+,\d+\]<std\w+>: | \d+:\s  # torchrun, mpirun, srun
      | \#\d+\ \d+\.\d+\s                                    # docker build
    )*""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Piece:
    """Whole lines, in UTF-8 and without colour."""

    text: bytes
    lower: bytes  # The same in lower case, in which keywords are looked up.
    first_line: int

    def lines_with(self, keyword: bytes) -> Iterator[tuple[int, str]]:
        """The keyword's position and the text of each line that has it. Repeats are left out."""
        seen = set()
        at = self.lower.find(keyword)
        while at >= 0:
            start, end = self._line_around(at)
            line = self.text[start:end]
            if line not in seen:
                seen.add(line)
                yield at, line.decode(errors="replace")
            # A long line was cut at `end`, perhaps in the middle of another keyword.
            first_unseen = end - len(keyword) + 1
            at = self.lower.find(keyword, max(at + 1, first_unseen))

    def _line_around(self, at: int) -> tuple[int, int]:
        """Where the line that holds position `at` starts and ends, within reach of it."""
        start = at - _REACH if at > _REACH else 0
        end = at + _REACH
        # A progress bar starts its line again with a carriage return.
        for line_break in (b"\n", b"\r"):
            before = self.text.rfind(line_break, start, at)
            if before >= 0:
                start = before + 1
            after = self.text.find(line_break, at, end)
            if after >= 0:
                end = after
        return start, end

    def line_number(self, at: int) -> int:
        return self.first_line + self.text.count(b"\n", 0, at)


def clean(line: str) -> str:
    """The line without what launchers and loggers put before it."""
    return _PREFIX.sub("", line, count=1).rstrip()


def _piece(text: bytes, first_line: int) -> Piece:
    if b"\x1b" in text:
        text = _ESCAPES.sub(b"", text)
    if not text.isascii():
        for fancy, plain in _PLAIN.items():
            text = text.replace(fancy.encode(), plain.encode())
    if b"\r" in text:
        # Among newlines, a lone carriage return is a progress bar's, and counts as no line.
        line_end = b"\r\n" if b"\n" in text else b"\r"
        text = text.replace(line_end, b"\n")
    return Piece(text, text.lower(), first_line)


def pieces(stream: IO[bytes]) -> Iterator[Piece]:
    blocks = iter(lambda: stream.read(PIECE), b"")
    decoded, _ = webencodings.iter_decode(blocks, "utf-8", errors="replace")
    unfinished, line_number = b"", 1
    for block in decoded:
        # Searching is fastest in bytes. Zeros are no text, and would split a keyword.
        text = unfinished + block.encode().replace(b"\0", b"")
        end = text.rfind(b"\n") + 1
        if len(text) - end > _LONGEST_LINE:
            # A line without an end is read in overlapping parts.
            finished, unfinished = text, text[-2 * _REACH :]
        else:
            finished, unfinished = text[:end], text[end:]
        piece = _piece(finished, line_number)
        yield piece
        line_number += piece.text.count(b"\n")
    yield _piece(unfinished.replace(b"\r", b"\n") + b"\n", line_number)
