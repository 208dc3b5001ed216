"""Finds equal rows with hash tables, as ONNX has no binary search and its Unique is slow.

A slot holds one row. Rows that lose theirs go into the next round's smaller table, under another
hash. Whole keys are compared, so the result is exact, and every round settles at least one row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gridkit.sparse._onnx.graph import (
    INT32,
    INT64,
    Array,
    all_of,
    arange,
    concat,
    full,
    until_empty,
)

# Vectors of int64 with an element for each row. The first is a hash.
Keys = Sequence[Array]

_EMPTY = 2**31 - 1
_SLOTS_FOR_A_ROW = 8
# Odd, so that a product that wraps around loses nothing.
_MIXERS = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x61C8864680B583EB


def hashed(words: Sequence[Any]) -> list[Any]:
    """The hash replaces the first word, which it and the others determine."""
    mixed = words[0] * _MIXERS[0]
    for word, mixer in zip(words[1:], _MIXERS[1:], strict=False):
        mixed = mixed + word * mixer
    return [mixed, *words[1:]]


def words_of(columns: Sequence[Any]) -> list[Any]:
    """Two columns in each, which sort as the columns do. A column may span up to 2^32."""
    alone = len(columns) % 2
    pairs = zip(columns[alone::2], columns[alone + 1 :: 2], strict=True)
    return [*columns[:alone], *(high * 2**32 + low for high, low in pairs)]


def keys_of(columns: Sequence[Array]) -> Keys:
    return hashed(words_of(columns))


def moved(keys: Keys, offsets: np.ndarray) -> Keys:
    """Those of all sites at the first of the offsets `[K, D]`, then at the second, and so on."""
    # Keys are linear in the coordinates.
    steps = hashed(words_of([np.zeros(len(offsets), np.int64), *offsets.T]))
    return [(key + step[:, None]).reshape(-1) for key, step in zip(keys, steps, strict=True)]


class _Table:
    """Each slot has the first of the rows that hash to it."""

    def __init__(self, hashes: Array) -> None:
        half = (hashes.size() + 1) * (_SLOTS_FOR_A_ROW // 2)
        # The quotient has the hash's highest bits. A negative one counts from the table's end.
        self._divisor = full([1], 2**63 - 1) / (half - 1)
        slots, rows = hashes / self._divisor, arange(hashes.size(), INT32)
        self._rows = full([half * 2], _EMPTY, INT32).put(slots, rows, "min")
        self.winners = self._rows[slots]  # For each row, the one that has its slot.

    def look_up(self, hashes: Array) -> Array:
        return self._rows[hashes / self._divisor]


def _same(keys: Keys, others: Keys, rows: Array) -> Array:
    return all_of([key.equals(other[rows]) for key, other in zip(keys, others, strict=True)])


def _for_next_round(keys: Keys, kept: Array) -> list[Array]:
    return [keys[0][kept] * _MIXERS[2], *(key[kept] for key in keys[1:])]


def first_equal(keys: Keys) -> Array:
    """For each row, the first that has the same key."""

    def settle(rows: Array, firsts: Array, *keys: Array) -> list[Array]:
        winners = _Table(keys[0]).winners
        lost = (~_same(keys, keys, winners)).nonzero()  # A later round corrects theirs.
        return [rows[lost], firsts.put(rows, rows[winners]), *_for_next_round(keys, lost)]

    rows = arange(keys[0].size())
    return until_empty(settle, rows, rows, *keys)[1]


def matches(sites: Keys, wanted: Keys) -> tuple[Array, Array]:
    """The places of those wanted keys that a site has, and the rows of these sites."""

    def settle(
        places: Array, rows: Array, found_places: Array, found_rows: Array, *keys: Array
    ) -> list[Array]:
        own, asked = keys[: len(sites)], keys[len(sites) :]
        table = _Table(own[0])
        seen = table.look_up(asked[0])
        # Most keys end here, at an empty slot.
        live = (seen < _EMPTY).nonzero()
        places, seen, asked = places[live], seen[live], tuple(key[live] for key in asked)
        is_hit = _same(asked, own, seen)
        hits, misses = is_hit.nonzero(), (~is_hit).nonzero()
        lost = (table.winners < arange(rows.size(), INT32)).nonzero()
        return [
            places[misses],
            rows[lost],
            concat([found_places, places[hits]]),
            concat([found_rows, rows[seen[hits]]]),
            *_for_next_round(own, lost),
            *_for_next_round(asked, misses),
        ]

    pending = arange(wanted[0].size()), arange(sites[0].size())
    nothing = full([0], 0, INT64)
    _, _, places, rows, *_ = until_empty(settle, *pending, nothing, nothing, *sites, *wanted)
    return places, rows
