"""Reads a log of any size and encoding in pieces, and finds the lines that hold a keyword."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

PIECE = 1 << 20
_LONGEST_LINE = 1 << 16
_REACH = 600  # Of a longer line, this much on each side of the keyword counts.

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    lower: bytes
    first_line: int

    def lines_with(self, keyword: bytes) -> Iterator[tuple[int, str]]:
        """Where each is, and its text. A line that repeats is given once."""
        text, find, seen = self.text, self.lower.find, set()
        at = find(keyword)
        while at >= 0:
            low = at - _REACH if at > _REACH else 0
            start, end = text.rfind(b"\n", low, at) + 1 or low, text.find(b"\n", at, at + _REACH)
            raw = text[start : (end := end if end >= 0 else at + _REACH)]
            if b"\r" in raw:  # A progress bar rewrites its line.
                start += raw.rfind(b"\r", 0, at - start) + 1
                raw = text[start:end].partition(b"\r")[0]
            if raw not in seen:
                seen.add(raw)
                yield at, raw.decode(errors="replace")
            at = find(keyword, max(at + 1, start + len(raw) - len(keyword) + 1))

    def line_number(self, at: int) -> int:
        return self.first_line + self.text.count(b"\n", 0, at)


def clean(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() if prefix else 0 :].rstrip()


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = (start[side:4096:2].count(0) for side in (0, 1))
    if abs(even - odd) * 4 > len(start[:4096]):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _utf8(stream: IO[bytes]) -> Iterator[bytes]:
    block = stream.read(max(PIECE, 4096))
    encoding = _wide_encoding(block)
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if encoding else None
    while block:
        # PowerShell appends UTF-16 to a UTF-8 file. Without its zeros, its ASCII reads the same.
        yield (decoder.decode(block).encode(errors="replace") if decoder else block).replace(
            b"\0", b""
        )
        block = stream.read(PIECE)


def _piece(text: bytes, first_line: int) -> Piece:
    if b"\x1b" in text:
        text = _ESCAPES.sub(b"", text)
    if not text.isascii():
        for fancy, plain in _PLAIN.items():
            text = text.replace(fancy.encode(), plain.encode())
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n") if b"\n" in text else text.replace(b"\r", b"\n")
    return Piece(text, text.lower(), first_line)


def pieces(stream: IO[bytes]) -> Iterator[Piece]:
    rest, line = b"", 1
    for block in _utf8(stream):
        text = rest + block
        end = text.rfind(b"\n") + 1
        endless = len(text) - end > _LONGEST_LINE
        # A line without an end is read in overlapping parts.
        whole, rest = (text, text[-2 * _REACH :]) if endless else (text[:end], text[end:])
        yield (piece := _piece(whole, line))
        line += piece.text.count(b"\n")
    yield _piece(rest.replace(b"\r", b"\n") + b"\n", line)
