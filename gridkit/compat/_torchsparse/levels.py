"""The sites and pairs that convolutions keep in a tensor's `kmaps`, and the arithmetic on them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gridkit.compat._torchsparse.helpers import ONES, flattened, make_ntuple
from gridkit.compat._torchsparse.tensor import Sparse, batch_first, rolled
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Offset, Rule, Sites, Window


def _changes(coords: Tensor) -> int | None:
    """torch's count of the changes in place, where it has a true one."""
    return None if engine.is_shared_with_numpy(coords) else engine.changes(coords)


class Level:
    """A tensor's coordinates as the engine needs them: batch index first, and each site once."""

    def __init__(self, coords: Tensor, rows: Tensor, batch_is_last: bool) -> None:
        self.coords = coords  # The program's own tensor.
        self._seen_at = _changes(coords)
        self._rows, self._batch_is_last = rows, batch_is_last
        self.sites = engine.new_sites(rows, ONES)
        # Only if coordinates repeat: each row's site, and each site's first row.
        self._repeats: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def given(where: str, coords: Tensor, batch_is_last: bool) -> "Level":
        rows = batch_first(where, coords, batch_is_last)
        level = Level(coords, rows, batch_is_last)
        sites, site_of_row, firsts = engine.distinct(rows)
        if not engine.is_known(sites.shape[0] == rows.shape[0]):
            level.sites, level._repeats = engine.new_sites(sites, ONES), (site_of_row, firsts)
        return level

    @staticmethod
    @engine.cacheable
    def made(sites: Tensor, batch_is_last: bool) -> "Level":
        """From distinct sites, batch index first. The program gets a copy, which it may change."""
        rows = sites.clone()
        return Level(rolled(rows, -1) if batch_is_last else rows.clone(), rows, batch_is_last)

    def _is_untouched(self) -> bool:
        return self._seen_at is not None and self._seen_at == _changes(self.coords)

    def holds(self, coords: Tensor) -> bool:
        if coords is self.coords and self._is_untouched():
            return True
        if torch.compiler.is_compiling():  # It cannot compare them.
            return False
        if coords.device != self._rows.device or coords.shape != self._rows.shape:
            return False
        return not self.differences(coords).any()

    def differences(self, coords: Tensor) -> Tensor:
        return (rolled(coords, 1) if self._batch_is_last else coords) != self._rows

    def output_coords(self) -> Tensor:
        """The coordinates as they were when the level was made."""
        if self._is_untouched():
            return self.coords
        return rolled(self._rows, -1) if self._batch_is_last else self._rows.clone()

    # As in TorchSparse 1.4 on the CPU, a repeated site is read from its first row and written to
    # all its rows. A transposed layer does the reverse.

    def read(self, feats: Tensor, transposed: bool) -> Tensor:
        if self._repeats is None:
            return feats
        site_of_row, firsts = self._repeats
        if transposed:
            return engine.reduce_rows(feats, site_of_row, firsts.shape[0], "sum")
        return feats.index_select(0, firsts)

    def write(self, feats: Tensor, transposed: bool) -> Tensor:
        if self._repeats is None:
            return feats
        site_of_row, firsts = self._repeats
        if transposed:
            return engine.reduce_rows(feats, firsts, site_of_row.shape[0], "sum")
        return engine.take_rows(feats, site_of_row).to(feats.dtype)

    @property
    def has_repeats(self) -> bool:
        return self._repeats is not None


@dataclass(frozen=True)
class Pairs:
    """An entry of `kmaps`."""

    fine: Level
    coarse: Level
    window: Window
    ranges: tuple[Integers | None, Integers | None] = (None, None)  # 2.1's: fine, then coarse.

    def convolve(
        self, feats: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        source, target = (self.coarse, self.fine) if transposed else (self.fine, self.coarse)
        along = engine.convolve_back if transposed else engine.convolve
        link = self.window.link(self.fine.sites, self.coarse.sites)
        feats = source.read(feats, transposed)
        if not target.has_repeats:
            return along(link, feats, weight, bias)
        out = target.write(along(link, feats, weight, None), transposed)
        return out if bias is None else out + engine.repeat_row(bias, out)


def stride_of(x: Sparse) -> Integers:
    """Programs also assign an integer or a list."""
    return make_ntuple(x.stride, 3)


def level_of(where: str, x: Sparse, kmaps: dict[Any, Any]) -> Level:
    """The cached level, unless a program has given the cache to other coordinates."""
    level: Level | None = kmaps.get((stride_of(x), "sites"))
    if level is None or not level.holds(x.coords):
        level = Level.given(where, x.coords, x._BATCH_IS_LAST)
        remember(kmaps, stride_of(x), level)
    return level


def remember(kmaps: dict[Any, Any], stride: Integers, level: Level) -> None:
    kmaps[stride, "sites"] = level


def earlier_pairs(
    where: str, x: Sparse, feats: Tensor, kmaps: dict[Any, Any], key: tuple[Any, ...]
) -> tuple[Pairs, Tensor]:
    """Those that a transposed layer reverses, and `feats` once they are known to be on them."""
    pairs: Pairs | None = kmaps.get(key)
    if pairs is None:
        caches = "cmaps and kmaps" if x._BATCH_IS_LAST else "_caches"
        raise ValueError(
            f"{where}: a transposed layer expected an earlier layer with kernel_size {key[1]}, "
            f"stride {key[2]} and dilation {key[3]} that led to the tensor stride {stride_of(x)}, "
            f"found none.\nRun that layer first, and give its output's {caches} to any "
            "SparseTensor that you make in between."
        )
    if not pairs.coarse.holds(x.coords):
        if torch.compiler.is_compiling():
            engine.check_row_count(where, "coords", x.coords, pairs.coarse.coords.shape[0], "sites")
            expected = f"{where}: expected the coordinates that the earlier layer returned"
            return pairs, engine.unless(pairs.coarse.differences(x.coords), feats, expected, str)
        raise ValueError(
            f"{where}: a transposed layer expected the {len(pairs.coarse.coords):,} coordinates "
            f"that the earlier layer returned, on {pairs.coarse.coords.device}, found "
            f"{len(x.coords):,} others on {x.coords.device}.\nKeep those rows in their order, and "
            "set the features of unwanted ones to zero."
        )
    return pairs, feats


def least(coords: Tensor) -> Tensor:
    return engine.least(coords, engine.COORDINATE_LIMIT)


def scaled(coords: Tensor, factors: Integers) -> Tensor:
    """Multiplies all but the batch index."""
    return engine.checked_coords(coords.long() * engine.integers([1, *factors], coords))


def cells_of(sites: Sites, stride: Integers) -> Tensor:
    """Each distinct `floor(site / stride)`."""
    return sites.reach(Rule.FLOOR, (0, 0, 0), stride, ONES, None).coords


def windows_over(sites: Sites, window: list[Offset], stride: Integers) -> Tensor:
    """Each distinct `cell` for which some `cell * stride + offset` is a site."""
    return sites.reach(Rule.WINDOW, flattened(window), stride, ONES, None).coords


def are_cells(size: Integers, stride: Integers) -> bool:
    """Whether TorchSparse takes a strided layer's outputs to be the cells of its inputs."""
    return all(step in (1, side) for side, step in zip(size, stride, strict=True))
