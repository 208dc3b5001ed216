"""Takes what the cells printed out of a saved Jupyter notebook, without loading it whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

import ijson

from gridkit.base.findings import Code, Finding, UsageError

_START = re.compile(r'\s*\{\s*"(cells|metadata|nbformat|nbformat_minor)"\s*:')
_OWN_FIELD = re.compile(r'"(cells|nbformat|kernelspec)"\s*:')

_OUTPUT = "cells.item.outputs.item"
# The fields that hold printed text, each with what follows it. Text is a string or a list of them.
_ENDINGS = {
    f"{_OUTPUT}.text": "",
    f"{_OUTPUT}.text.item": "",
    f"{_OUTPUT}.data.text/plain": "",
    f"{_OUTPUT}.data.text/plain.item": "",
    f"{_OUTPUT}.traceback.item": "\n",
}


def starts_one(head: str) -> bool:
    return bool(_START.match(head) and _OWN_FIELD.search(head))


def _printed(blocks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Each text with the number of its cell."""
    cell, ends_in_newline = 0, True
    try:
        for field, event, value in ijson.parse(ijson.from_iter(filter(None, blocks))):
            if event == "start_map" and field == "cells.item":
                cell += 1
            elif event == "string" and field in _ENDINGS:
                text = value + _ENDINGS[field]
                ends_in_newline = text.endswith("\n")
                yield cell, text
            elif event == "end_map" and field == _OUTPUT and not ends_in_newline:
                ends_in_newline = True
                yield cell, "\n"
    except (ijson.JSONError, UnicodeError):
        message = f"expected a whole notebook, found one that is damaged or ends in cell {cell}."
        fix = "Save it again, or paste the cell's output into `gridkit explain`."
        raise UsageError(Finding.error(Code.UNREADABLE, "the log", message, fix)) from None


def outputs(blocks: Iterable[bytes]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The number of each cell that printed something, from 1, and that text in UTF-8."""
    for cell, texts in groupby(_printed(blocks), key=lambda printed: printed[0]):
        yield cell, (text.encode(errors="replace") for _, text in texts)
