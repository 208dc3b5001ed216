"""Reads x, y and z from PLY and PCD, which are each a header and then a table.

NumPy reads the table. Libraries for these formats parse text in the type that the header states,
usually float32, which moves map coordinates by up to a quarter of a metre.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

_PLY_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}


@dataclass
class Table:
    """As a header states it. Names may repeat, as PCD calls all its padding `_`."""

    rows: int
    names: list[str] = field(default_factory=list)
    types: list[np.dtype] = field(default_factory=list)  # One of several values has a shape.
    has_lists: bool = False  # PLY's, which make the rows differ in length.

    @property
    def size(self) -> int:
        """In a binary file."""
        if self.has_lists:
            raise ValueError("it has a list property in or before its vertices")
        return self.rows * sum(kind.itemsize for kind in self.types)

    @property
    def xyz(self) -> list[int]:
        if not {"x", "y", "z"} <= set(self.names):
            raise ValueError(f"it has no x, y and z among its fields {self.names}")
        return [self.names.index(axis) for axis in "xyz"]


def _header(file: BinaryIO, last_word: str) -> list[list[str]]:
    """The words of each line. Only comments go beyond ASCII, and Latin-1 takes any byte."""
    lines = []
    for line in file:
        if words := line.decode("latin-1").split():
            lines.append(words)
            if words[0] == last_word:
                return lines
    raise ValueError(f"it has no header that ends with {last_word}")


def _lines(file: BinaryIO, stated: int) -> list[bytes]:
    lines = [line for line in file.read().splitlines() if line.strip()]
    if len(lines) != stated:
        raise ValueError(f"it has {len(lines):,} rows, where its header states {stated:,}")
    return lines


def _from_text(lines: list[bytes], table: Table) -> np.ndarray:
    if table.has_lists:
        raise ValueError("it has a list property in its vertices")
    starts = np.cumsum([0, *(kind.itemsize // kind.base.itemsize for kind in table.types)])
    values = np.loadtxt(lines, ndmin=2) if lines else np.empty((0, starts[-1]))
    if values.shape[1] != starts[-1]:
        raise ValueError(f"it has {values.shape[1]} columns, where its header states {starts[-1]}")
    return values[:, starts[table.xyz]]


def _check_size(data: bytes, size: int) -> None:
    if len(data) < size:
        raise ValueError(f"it has {len(data):,} bytes of points, where its header states {size:,}")


def _from_rows(data: bytes, table: Table) -> np.ndarray:
    _check_size(data, table.size)
    row = np.dtype([("", kind) for kind in table.types])
    rows = np.frombuffer(data, row, table.rows)
    return np.column_stack([rows[f"f{column}"] for column in table.xyz])


def _from_columns(data: bytes, table: Table) -> np.ndarray:
    _check_size(data, table.size)
    starts = np.cumsum([0, *(kind.itemsize * table.rows for kind in table.types)])
    columns = [np.frombuffer(data, table.types[n], table.rows, starts[n]) for n in table.xyz]
    return np.column_stack(columns)


def read_ply(file: BinaryIO) -> np.ndarray:
    encoding, tables = "", {}
    for key, *words in _header(file, "end_header"):
        if key == "format":
            encoding = words[0]
        elif key == "element":
            table = tables[words[0]] = Table(int(words[1]))
        elif key == "property" and words[0] == "list":
            table.has_lists = True
        elif key == "property":
            table.names.append(words[1])
            kind = np.dtype(_PLY_TYPES.get(words[0], words[0]))  # Others write "float32".
            table.types.append(kind.newbyteorder(">" if encoding == "binary_big_endian" else "<"))
    if "vertex" not in tables:
        raise ValueError(f"it has no vertex among its elements {list(tables)}")
    vertices, earlier = tables["vertex"], list(tables.values())[: list(tables).index("vertex")]
    if encoding == "ascii":
        lines = _lines(file, sum(table.rows for table in tables.values()))
        start = sum(table.rows for table in earlier)
        return _from_text(lines[start : start + vertices.rows], vertices)
    if encoding not in ("binary_little_endian", "binary_big_endian"):
        raise ValueError(f"it has the unknown format {encoding!r}")
    file.read(sum(table.size for table in earlier))
    return _from_rows(file.read(), vertices)


def read_pcd(file: BinaryIO, decompress_lzf: Callable[[bytes, int], bytes | None]) -> np.ndarray:
    header = {key: words for key, *words in _header(file, "DATA")}
    if missing := {"FIELDS", "SIZE", "TYPE", "POINTS"} - header.keys():
        raise ValueError(f"its header lacks {', '.join(sorted(missing))}")
    table = Table(int(header["POINTS"][0]), header["FIELDS"])
    counts = header.get("COUNT", ["1"] * len(table.names))
    for letter, size, count in zip(header["TYPE"], header["SIZE"], counts, strict=True):
        table.types.append(np.dtype((f"<{letter.lower()}{size}", (int(count),))))
    encoding = header["DATA"][0]
    if encoding == "ascii":
        return _from_text(_lines(file, table.rows), table)
    if encoding == "binary":
        return _from_rows(file.read(), table)
    if encoding != "binary_compressed":
        raise ValueError(f"it has the unknown DATA {encoding!r}")
    packed_size, size = struct.unpack("<II", file.read(8))
    if size != table.size:
        raise ValueError(f"it unpacks to {size:,} bytes, where its header states {table.size:,}")
    packed = file.read(packed_size)
    _check_size(packed, packed_size)
    return _from_columns(decompress_lzf(packed, size) or b"", table)
