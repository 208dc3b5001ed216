"""Reads a log of any size in pieces, and finds the rows that hold a keyword."""

import functools
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, repeat

PIECE = 1 << 18
_LONGEST_UNFINISHED = 1 << 16
# A row is a line, or a part of one: a progress bar starts its line again with a carriage return,
# and a long line is cut, so that no pattern is given much text.
_ROW = re.compile(rb"[^\r\n]{1,1000}[\r\n]?|[\r\n]+")

_ESCAPES = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)"
)
_PLAIN = {
    "\u00a0": " ",
    "\u2018": "'",
    "\u2019": "'",
    "\u201c": '"',
    "\u201d": '"',
    "\u2502": " ",  # The side of a box around a traceback.
}
_BLANKS = b" \t\r\n"
_ONLY_LETTERS = bytes(byte if bytes([byte]).isalpha() else ord(" ") for byte in range(256))


@functools.cache
def _longest_word(keyword: bytes) -> bytes:
    return max(keyword.translate(_ONLY_LETTERS).split(), key=len, default=b"")


class Piece:
    """Rows in UTF-8 and without colour.

    The first and the last belong to the neighbouring pieces, and only complete wrapped messages.
    """

    def __init__(self, rows: list[bytes], first_line: int) -> None:
        self.rows = rows
        self._first_line = first_line

    def line_number(self, row: int) -> int:
        return self._first_line + b"".join(self.rows[:row]).count(b"\n")

    def ending(self) -> "Piece | None":
        """The last of its own rows that has text, as a piece."""
        for row in reversed(range(1, len(self.rows) - 1)):
            if self.rows[row].strip():
                return Piece([b"", self.rows[row], b""], self.line_number(row))
        return None

    def may_hold(self, keyword: bytes) -> bool:
        return _longest_word(keyword) in self._vocabulary

    def count(self, keyword: bytes) -> int:
        return self._squeezed.count(keyword)

    def distinct_rows_with(self, keyword: bytes) -> list[tuple[int, bytes]]:
        """The rows in which the keyword starts, whatever blanks and line breaks lie within it.

        Each comes with its text and its neighbours', in the form of a keyword. Logs repeat
        themselves, so only the first of equal ones is given.
        """
        text, ends = self._squeezed, self._ends
        first_rows: dict[bytes, int] = {}
        at = text.find(keyword, ends[0])
        while 0 <= at < ends[-2]:
            row = bisect_right(ends, at)
            first_rows.setdefault(text[ends[row - 2] if row > 1 else 0 : ends[row + 1]], row)
            at = text.find(keyword, ends[row])
        return [(row, around) for around, row in first_rows.items()]

    @functools.cached_property
    def _squeezed_rows(self) -> list[bytes]:
        return list(map(bytes.translate, self.rows, repeat(None), repeat(_BLANKS)))

    @functools.cached_property
    def _squeezed(self) -> bytes:
        return b"".join(self._squeezed_rows).lower()

    @functools.cached_property
    def _ends(self) -> Sequence[int]:
        """Where each row ends in the squeezed text."""
        return array("I", accumulate(map(len, self._squeezed_rows)))

    @functools.cached_property
    def _vocabulary(self) -> bytes:
        """Each run of letters once. Logs repeat themselves, so this soon rules keywords out."""
        return b" ".join(set(self._squeezed.translate(_ONLY_LETTERS).split()))


def _plain(text: bytes) -> bytes:
    if b"\x1b" in text:
        text = _ESCAPES.sub(b"", text)
    if not text.isascii():
        for fancy, plain in _PLAIN.items():
            text = text.replace(fancy.encode(), plain.encode())
    if b"\r" in text:
        # Among newlines, a lone carriage return is a progress bar's, and counts as no line.
        line_end = b"\r\n" if b"\n" in text else b"\r"
        text = text.replace(line_end, b"\n")
    return text


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    text = bytearray()
    for block in blocks:
        text += block
        if len(text) >= PIECE:
            end = text.rfind(b"\n") + 1
            if len(text) - end > _LONGEST_UNFINISHED:
                end = len(text)
            yield bytes(text[:end])
            del text[:end]
    yield bytes(text)


def pieces(blocks: Iterable[bytes]) -> Iterator[Piece]:
    """`blocks` is the log in UTF-8, cut anywhere."""
    rows, first_line = [b""], 1
    # The empty row at the end is the last one's neighbour.
    for text in chain(_whole_lines(blocks), [b"\n"]):
        rows += _ROW.findall(_plain(text))
        if len(rows) > 2:
            piece = Piece(rows, first_line)
            yield piece
            first_line = piece.line_number(len(rows) - 2)
            rows = rows[-2:]
