"""Neighbour caches. FlexGEMM trusts the one that it is given, and these know what they are for."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridkit.compat._names import Explains, refuse
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Sites, Window


class Kernel(NamedTuple):
    size: Integers
    stride: Integers
    padding: Integers
    dilation: Integers

    def window(self, where: str) -> Window:
        steps = list(itertools.product(*[range(side) for side in self.size]))
        return Window.of(where, steps, self.stride, self.dilation, [-pad for pad in self.padding])


class Rows:
    """Sites, and a program's tensor of their coordinates, which it may change in place."""

    def __init__(self, sites: Sites, coords: Tensor | None = None) -> None:
        self.sites = sites
        self._recognise(coords)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the program's tensor, whose copy would start a new count of changes."""
        return Rows, (self.sites,)

    def _recognise(self, coords: Tensor | None) -> None:
        self._seen = None if coords is None else (coords, engine.changes(coords))

    def are(self, coords: Tensor) -> bool:
        """Comparing values waits for the GPU, so that is done once for a tensor, if it can be."""
        if self._seen is not None and not engine.is_shared_with_numpy(coords):
            known, changes = self._seen
            if known is coords and changes is not None and changes == engine.changes(coords):
                return True
        own = self.sites.coords
        if torch.compiler.is_compiling() or own.device != coords.device:
            return False
        if not torch.equal(own, coords if coords.dtype == own.dtype else coords.long()):
            return False
        self._recognise(coords)
        return True

    def hand_out(self) -> Tensor:
        """A copy of the coordinates."""
        coords = self.sites.coords.clone()
        self._recognise(coords)
        return coords


class Pairing(NamedTuple):
    """`origin` tells how the output's sites were found, and is None if they were given."""

    kernel: Kernel
    window: Window
    inputs: Rows
    outputs: Rows
    origin: tuple[Integers, str | None] | None = None

    def table(self) -> Tensor:
        """For each offset and output row, the input row or -1."""
        fine, coarse, window = self.inputs.sites, self.outputs.sites, self.window
        return engine.neighbor_table(fine.coords, coarse.coords, window.offsets, window.stride)


class NeighborCache(Explains):
    _LIBRARY = "flexgemm"
    _pairing: Pairing

    def __init__(self, pairing: Pairing | None = None, **maps: object) -> None:
        if pairing is None or maps:
            instead = "Pass neighbor_cache=None, and keep the cache that the convolution returns."
            refuse("NeighborCache", "a cache from your own maps", instead)
        self._pairing = pairing

    @property
    def neighbor_map(self) -> Tensor:
        """uint32 `[M, K]`, with 2^32 - 1 for no row. Changing it does not change a convolution."""
        return self._pairing.table().T.contiguous().view(torch.uint32)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def pairing_of(where: str, cache: NeighborCache | None) -> Pairing | None:
    if cache is not None and not isinstance(cache, NeighborCache):
        raise TypeError(
            f"{where}: expected a neighbor_cache that a convolution returned, or None, found "
            f"{type(cache).__name__}.\nThe arguments are feats, coords, shape, weight, bias and "
            "then the cache."
        )
    return None if cache is None else cache._pairing


def unless_stale(where: str, feats: Tensor, cached: Pairing, needed: Pairing) -> Tensor:
    """The features, if the cache has the pairs that are needed, as it does for a moved cloud."""
    expected = f"{where}: expected a neighbor_cache for these coordinates and this kernel"
    advice = "Pass neighbor_cache=None, and keep one cache for each set of sites and each kernel."
    if cached.kernel != needed.kernel:
        raise ValueError(f"{expected}, {needed.kernel}, found one for {cached.kernel}.\n{advice}")
    old, new = cached.table().to(feats.device), needed.table()
    found = f"one for other coordinates.\n{advice}"
    if not arguments.holds(old.shape[1] == new.shape[1]):
        raise ValueError(f"{expected}, found {found}")
    return engine.unless(old != new, feats, expected, lambda: found)
