"""The pairs of rows between two levels, and their maps, each of which is built at its first use."""

import threading

import torch
from torch import Tensor

from gridkit.native import streams
from gridkit.sparse._ops import maps
from gridkit.sparse._ops.maps import Map
from gridkit.sparse._parents import Integers, ParentMaps


class _Capture(threading.local):
    is_private = False  # Set by `graphed`, whose sites nothing outside its graph will read.


capture = _Capture()


def may_cache(made: Tensor, source: Tensor) -> bool:
    """Not without values, which torch.export's fake tensors lack, as does work being captured."""
    return type(made) is type(source) and (not streams.capturing(made.device) or capture.is_private)


class Link:
    """The pairs `fine = coarse * stride + offset` between two levels, seen from either."""

    def __init__(
        self,
        fine: Tensor,
        coarse: Tensor,
        window: tuple[Integers, Integers],
        mirror: Integers,
        source: ParentMaps | None,
    ) -> None:
        self.fine, self._coarse, self._window = fine, coarse, window
        self.mirror = mirror  # If given, the map is its own inverse but for the order of offsets.
        self._source = source  # If given, no map needs a search.
        self._maps: dict[tuple[bool, int], Map] = {}
        self.watch: object = None  # A weak reference that drops this link with its fine sites.

    def map(self, upwards: bool = False, sort_from: int = 0) -> Map:
        """For each coarse row the fine rows, or `upwards` the reverse. See `tiles.sort_from`.

        The order of a map's columns decides that of a layer's sums. So a layer gets the form that
        it asks for even if the other one exists, or its bits would depend on the layers before it.
        """
        if (made := self._maps.get((upwards, sort_from))) is not None:
            return made
        columns = (self.fine if upwards else self._coarse).shape[0]
        if sort_from > 1 and not torch.compiler.is_compiling() and isinstance(columns, int):
            made = self.map(upwards, int(columns >= sort_from))  # Always or never.
        else:
            made = self._build(upwards, sort_from, columns)
        if may_cache(made.table, self.fine):
            self._maps[upwards, sort_from] = made
        return made

    def _build(self, upwards: bool, sort_from: int, columns: int) -> Map:
        offsets, step = self._window
        form = maps.may_pack(len(offsets) // len(step), columns), sort_from
        if self._source is not None:
            return Map(
                *maps.sparse_parent_map(*self._source, self._coarse.shape[0], upwards, *form)
            )
        if not upwards:
            search = self.fine, self._coarse, offsets, step, self.mirror
            return Map(*maps.sparse_neighbors(*search, *form))
        known = [found for (is_up, _), found in self._maps.items() if not is_up]
        return Map(*maps.sparse_invert(*(known[0] if known else self.map()), columns, *form))

    def both_ways(
        self, features: Tensor, upwards: bool = False, sort_from: int = 0
    ) -> tuple[Tensor | None, ...]:
        """A map, and its inverse if these features will need a gradient."""
        there = self.map(upwards, sort_from)
        if self.mirror and not upwards:
            return *there, *there
        if features.requires_grad and torch.is_grad_enabled():
            return *there, *self.map(not upwards, sort_from)
        return *there, None, None
