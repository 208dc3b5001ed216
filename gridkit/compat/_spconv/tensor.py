"""spconv's sparse tensor."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gridkit.compat import _settings
from gridkit.compat._names import Explains, refuse
from gridkit.native import arguments, streams
from gridkit.sparse import engine
from gridkit.sparse.engine import COORDINATE_LIMIT, Sites, SparseTensor, Window

_NAME = "SparseConvTensor"


def _counting_copy(indices: Tensor) -> Tensor:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return indices.clone()
    return indices.clone()


class Level:
    """The sites behind `indices`, which programs assign to and change in place."""

    def __init__(
        self, sites: Sites, indices: Tensor | None = None, rows: Tensor | None = None
    ) -> None:
        self.sites, self._rows = sites, rows
        if rows is not None:
            streams.publish(rows)
        if indices is None or indices.is_inference():  # Those do not count their changes.
            indices = _counting_copy(sites.coords if indices is None else indices)
        streams.publish(indices)
        self._indices, self.version = indices, indices._version

    @property
    def indices(self) -> Tensor:
        return streams.acquire(self._indices)

    @property
    def rows(self) -> Tensor | None:
        """Each row's site, if some indices repeat."""
        return None if self._rows is None else streams.acquire(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Level, (self.sites, self.current().indices, self.rows)

    def describes(self, x: "SparseConvTensor") -> bool:
        """Whether the program has left the tensor's indices and sizes as they were."""
        if x.indices is not self.indices or x.indices._version != self.version:
            return False
        return tuple(x.spatial_shape) == self.sites.shape and x.batch_size == self.sites.batch.given

    def current(self) -> "Level":
        """With its indices as they were, should the program have changed them since."""
        if self.indices._version == self.version:
            return self
        coords = self.sites.coords
        return Level(self.sites, None if self.rows is None else coords[self.rows], self.rows)

    def merged(self, features: Tensor) -> Tensor:
        """One row for each site."""
        if self._rows is None:
            return features
        rows = streams.acquire(self._rows)
        count, how = len(self.sites.coords), _settings.duplicates or "mean"
        if how != "first":
            return engine.reduce_rows(features, rows, count, how)
        numbers = torch.arange(len(rows), device=rows.device)
        firsts = numbers.new_full([count], len(numbers)).scatter_reduce(0, rows, numbers, "amin")
        return features.index_select(0, firsts)

    def repeated(self, features: Tensor) -> Tensor:
        """One row for each index."""
        if self._rows is None:
            return features
        return engine.take_rows(features, streams.acquire(self._rows)).to(features.dtype)


@dataclass(frozen=True)
class Step(Explains):
    """What an inverse convolution undoes."""

    _LIBRARY = "spconv"

    before: Level
    out_spatial_shape: Sequence[int]
    kernel_size: list[int]
    window: Window
    transposed: bool

    @property
    def indices(self) -> Tensor:
        return self.before.current().indices


def _whole(shape: Any) -> Any:
    """Programs divide a range by a voxel's size, and pass the floats."""
    sides = shape.tolist() if hasattr(shape, "tolist") else shape
    if not isinstance(sides, (list, tuple)):
        return sides
    return [int(n) if isinstance(n, float) and math.isfinite(n) else n for n in sides]


def _check_rows(x: "SparseConvTensor") -> None:
    """Any dtype will do until a layer computes, as labels and masks are made dense too."""
    features, indices = x.features, x.indices
    arguments.tensor(_NAME, "features", features)
    if features.dim() != 2:
        arguments.shaped(_NAME, "features", features, "N", "C")
    engine.check_row_count(_NAME, "features", features, indices.shape[0], "indices")
    if features.device != indices.device:
        arguments.same_device(_NAME, features=features, indices=indices)


def _checked(x: "SparseConvTensor") -> Level:
    axes = engine.check_coords(_NAME, "indices", x.indices)
    shape = arguments.integers(_NAME, "spatial_shape", x.spatial_shape, axes, high=COORDINATE_LIMIT)
    batch = arguments.integer(_NAME, "batch_size", x.batch_size, 0, COORDINATE_LIMIT)
    given = engine.checked_coords(x.indices, shape=shape, batch_size=batch)
    coords, rows, firsts = engine.distinct(given)
    if len(coords) < len(given) and _settings.duplicates is None:
        is_repeat = firsts[rows] != torch.arange(len(rows), device=rows.device)
        row = int(is_repeat.nonzero()[0])
        raise ValueError(
            f"{_NAME}: expected distinct indices, but row {row}, {tuple(given[row].tolist())}, "
            f"repeats row {int(firsts[rows[row]])}.\nRemove such rows, or have them merged: "
            'install(duplicates="mean"), or python -m gridkit.compat --duplicates mean.'
        )
    sites = engine.new_sites(coords, (1,) * axes, shape=shape, batch_size=batch)
    return Level(sites, x.indices, rows if len(coords) < len(given) else None)


class SparseConvTensor(Explains):
    """The indices are checked when a layer first needs them. The arguments after `indice_dict`
    choose spconv's algorithms and timers, and cannot change a result."""

    _LIBRARY = "spconv"

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Step] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
    ) -> None:
        if voxel_num is not None:
            refuse(_NAME, "voxel_num", "Pass only the rows that are in use.")
        if benchmark or enable_timer:
            refuse(_NAME, "timing", "Use torch.profiler.")
        axes = engine.check_coords(_NAME, "indices", indices)
        shape = arguments.integers(
            _NAME, "spatial_shape", _whole(spatial_shape), axes, 1, COORDINATE_LIMIT
        )
        self.features, self.indices, self.spatial_shape = features, indices, list(shape)
        self.batch_size = arguments.integer(_NAME, "batch_size", batch_size, 0, COORDINATE_LIMIT)
        self.grid, self.voxel_num, self.benchmark = grid, None, False
        self.indice_dict = {} if indice_dict is None else indice_dict
        self._level: Level | None = None
        _check_rows(self)

    def _checked_level(self) -> Level:
        if self._level is None or not self._level.describes(self):
            self._level = _checked(self)
            self.indices = self._level.indices
        _check_rows(self)
        return self._level

    def _on(self, level: Level, features: Tensor) -> "SparseConvTensor":
        made = self.replace_feature(features)
        made._level, made.indices = level, level.indices
        made.spatial_shape = list(level.sites.shape or ())
        return made

    def shadow_copy(self) -> "SparseConvTensor":
        made = object.__new__(type(self))
        made.__dict__ = vars(self).copy()
        made.spatial_shape = copy.copy(self.spatial_shape)
        return made

    def __repr__(self) -> str:
        return f"{_NAME}[shape={self.features.shape}]"

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """The rows need not match yet: programs assign the indices afterwards."""
        arguments.tensor("replace_feature", "the features", feature)
        made = self.shadow_copy()
        made.features = engine.guarded(feature)
        return made

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def find_indice_pair(self, key: object) -> Step | None:
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        level = self._checked_level()
        cells = engine.as_native(level.merged(self.features), level.sites).dense()
        return cells if channels_first else cells.movedim(1, -1).contiguous()

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """From `[B, *shape, C]`."""
        arguments.tensor("from_dense", "x", x)
        found = SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(found.features, found.coords, found.shape, found.batch_size)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Row by row, as in spconv."""
        if not isinstance(other, (SparseConvTensor, Tensor)):
            return NotImplemented
        if isinstance(other, SparseConvTensor):
            check_same_rows("addition", [self, other])
            other = other.features
        return self.replace_feature(self.features + other)

    __radd__ = __add__


def check_same_rows(where: str, tensors: Sequence[SparseConvTensor]) -> None:
    first = tensors[0].indices
    for x in tensors[1:]:
        arguments.same_device(where, one=tensors[0].features, another=x.features)
        if x.indices is not first and not torch.equal(x.indices, first):
            raise ValueError(
                f"{where}: expected tensors with the same indices in the same order, found others."
                "\nReturn to the first one's sites with SparseInverseConv3d and an indice_key."
            )


def check_tensor(where: str, x: object, axes: int | None = None) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(
            f"{where}: expected a {_NAME}, found {type(x).__name__}.\nA module that takes one "
            "inside SparseSequential must derive from SparseModule."
        )
    if axes is None:
        return
    if x.features.dtype not in arguments.FLOATS or x.features.dim() != 2:
        arguments.floats(where, "features", x.features, "N", "C")
    if len(x.spatial_shape) != axes:
        raise ValueError(
            f"{where}: expected {axes} axes, found the spatial_shape {x.spatial_shape}.\n"
            f"Use the {len(x.spatial_shape)}d layer."
        )
