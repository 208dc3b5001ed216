"""spconv's sparse tensor."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gridkit.compat import _settings, _trees
from gridkit.compat._names import Explains, refuse
from gridkit.compat._spconv.pairs import pair_lists
from gridkit.native import arguments, streams
from gridkit.sparse import engine
from gridkit.sparse.engine import COORDINATE_LIMIT, Sites, SparseTensor, Window

_NAME = "SparseConvTensor"


@engine.cacheable
def _counting_copy(indices: Tensor) -> Tensor:
    return indices.clone()


class Level:
    """The sites behind `indices`, which programs assign to and change in place."""

    def __init__(
        self, sites: Sites, indices: Tensor | None = None, rows: Tensor | None = None
    ) -> None:
        self.sites, self._rows = sites, rows
        if rows is not None:
            streams.publish(rows)
        if indices is None or engine.changes(indices) is None:
            indices = _counting_copy(sites.coords if indices is None else indices)
        streams.publish(indices)
        self._indices, self.version = indices, engine.changes(indices)

    @property
    def indices(self) -> Tensor:
        return streams.acquire(self._indices)

    @property
    def rows(self) -> Tensor | None:
        """Each row's site, if some indices repeat."""
        return None if self._rows is None else streams.acquire(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Level, (self.sites, self.current().indices, self.rows)

    def _as_made(self) -> Tensor:
        return self.sites.coords if self.rows is None else self.sites.coords[self.rows]

    def _is_untouched(self) -> bool:
        indices = self._indices
        if engine.changes(indices) != self.version:
            return False
        return not engine.is_shared_with_numpy(indices) or torch.equal(indices, self._as_made())

    def describes(self, x: "SparseConvTensor") -> bool:
        """Whether the program has left the tensor's indices and sizes as they were."""
        if x.indices is not self.indices or not self._is_untouched():
            return False
        sizes = self.sites.batch.given, *(self.sites.shape or ())
        return engine.are_known_equal((x.batch_size, *whole(x.spatial_shape)), sizes)

    def current(self) -> "Level":
        """With its indices as they were, should the program have changed them since."""
        if self._is_untouched():
            return self
        return Level(self.sites, None if self.rows is None else self._as_made(), self.rows)

    def merged(self, features: Tensor) -> Tensor:
        """One row for each site."""
        if self._rows is None:
            return features
        rows = streams.acquire(self._rows)
        count, how = self.sites.coords.shape[0], _settings.duplicates or "mean"
        if how != "first":
            return engine.reduce_rows(features, rows, count, how)
        numbers = torch.arange(rows.shape[0], device=rows.device)
        firsts = numbers.new_full([count], rows.shape[0]).scatter_reduce(0, rows, numbers, "amin")
        return features.index_select(0, firsts)

    def repeated(self, features: Tensor, tail: engine.Tail | None = None) -> Tensor:
        """One row for each index. The tail comes after that, as a normalisation counts them all."""
        rows = self.rows
        out = features if rows is None else engine.take_rows(features, rows).to(features.dtype)
        return out if tail is None else tail.applied(out)


@dataclass(frozen=True, repr=False, eq=False)
class Step(Explains):
    """What a layer leaves under its `indice_key`, and what an inverse convolution undoes."""

    _LIBRARY = "spconv"

    before: Level
    out_spatial_shape: Sequence[int]
    kernel_size: list[int]
    window: Window
    transposed: bool
    # Tensors from older pickles lack the rest, which an inverse convolution does not need.
    after: Level
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_subm: bool = False

    @property
    def indices(self) -> Tensor:
        return self.before.current().indices

    @property
    def out_indices(self) -> Tensor:
        return self.after.current().indices

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.before.sites.shape or ())

    @property
    def ksize(self) -> list[int]:
        return self.kernel_size

    @property
    def indice_pairs(self) -> Tensor:
        """`[2, K, N]`: for each offset the input rows and the output rows, filled up with -1."""
        return streams.acquire(self._pair_lists[0])

    @property
    def indice_pair_num(self) -> Tensor:
        """spconv 2 counts only the first half of a submanifold window, which the rest mirrors."""
        counts = self.pair_counts.clone()
        if self.is_subm:
            counts[len(counts) // 2 :] = 0
        return counts

    @property
    def pair_counts(self) -> Tensor:
        return streams.acquire(self._pair_lists[1])

    @functools.cached_property
    def _pair_lists(self) -> tuple[Tensor, Tensor]:
        """Made only when a program asks, as the layers have maps of another form."""
        if self.before.rows is not None:
            instead = "Remove the repeated rows before you make the tensor."
            refuse("indice_pairs", "a tensor with repeated indices", instead)
        lists = pair_lists(self.window, self.before.sites, self.after.sites, self.transposed)
        for tensor in lists:
            streams.publish(tensor)
        return lists

    def levels(self) -> list[Level]:
        return [self.before, self.after] if "after" in vars(self) else [self.before]

    def follow(self, source: Level, target: Level, *operands: Any, back: bool = False) -> Tensor:
        """Convolves along the window, or against it if `back`."""
        if self.transposed == back:
            return engine.convolve(self.window.link(source.sites, target.sites), *operands)
        return engine.convolve_back(self.window.link(target.sites, source.sites), *operands)


def whole(shape: Any) -> Any:
    """Programs divide a range by a voxel's size, and pass the floats."""
    sides = shape.tolist() if hasattr(shape, "tolist") else shape
    if not isinstance(sides, (list, tuple)):
        return sides
    return [int(n) if isinstance(n, float) and math.isfinite(n) else n for n in sides]


def copied(shape: list[int]) -> list[int]:
    """Programs also assign arrays and tensors. torch.compile cannot trace `copy.copy` of these."""
    return shape.copy() if isinstance(shape, (list, np.ndarray)) else copy.copy(shape)


def _check_rows(x: "SparseConvTensor") -> None:
    """Any dtype will do until a layer computes, as labels and masks are made dense too."""
    features, indices = x.features, x.indices
    arguments.tensor(_NAME, "features", features)
    if features.dim() != 2:
        arguments.shaped(_NAME, "features", features, "N", "C")
    engine.check_row_count(_NAME, "features", features, indices.shape[0], "indices")
    if features.device != indices.device:
        arguments.same_device(_NAME, features=features, indices=indices)


def _known(x: "SparseConvTensor") -> Level | None:
    """Programs wrap a layer's indices and `indice_dict` in a new tensor, and expect its maps."""
    steps = [step for step in x.indice_dict.values() if isinstance(step, Step)]
    return next((level for step in steps for level in step.levels() if level.describes(x)), None)


def _checked(x: "SparseConvTensor") -> Level:
    axes = engine.check_coords(_NAME, "indices", x.indices)
    shape = arguments.integers(
        _NAME, "spatial_shape", whole(x.spatial_shape), axes, 1, COORDINATE_LIMIT
    )
    batch = arguments.integer(_NAME, "batch_size", x.batch_size, 0, COORDINATE_LIMIT)
    refuses, rows = _settings.duplicates is None, None
    try:
        coords = engine.checked_coords(
            x.indices, shape=shape, batch_size=batch, refuse_repeats=refuses
        )
    except engine.RepeatedSiteError as error:
        raise ValueError(
            f"{_NAME}: expected distinct indices, but {error.found}.\nRemove such rows, or have "
            'them merged: install(duplicates="mean"), or python -m gridkit.compat --duplicates '
            "mean."
        ) from None
    if not refuses:
        coords, rows, _ = engine.distinct(coords)
        rows = None if engine.is_known(coords.shape[0] == rows.shape[0]) else rows
    sites = engine.new_sites(coords, (1,) * axes, shape=shape, batch_size=batch)
    return Level(sites, x.indices, rows)


class SparseConvTensor(Explains, engine.FeatureHolder, is_a_pytree=True):
    """The indices are checked when a layer first needs them. The arguments after `indice_dict`
    choose spconv's timers and allocator. It never reads `force_algo`."""

    _LIBRARY = "spconv"
    _FEATURES = "features"

    # Wrappers copy these from one tensor to the next. Nothing here reads them.
    thrust_allocator: object = None
    _timer: object = None
    force_algo: object = None
    int8_scale: object = None

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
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
            _NAME, "spatial_shape", whole(spatial_shape), axes, 1, COORDINATE_LIMIT
        )
        self.features, self.indices, self.spatial_shape = features, indices, list(shape)
        self.batch_size = arguments.integer(_NAME, "batch_size", batch_size, 0, COORDINATE_LIMIT)
        self.grid, self.voxel_num, self.benchmark = grid, None, False
        self.force_algo = force_algo
        self.indice_dict = {} if indice_dict is None else indice_dict
        self._level: Level | None = None
        _check_rows(self)

    @property
    def _features(self) -> Tensor:
        """spconv's own field, which wrappers assign, at times with more than two axes."""
        return self.features

    @_features.setter
    def _features(self, features: Tensor) -> None:
        self.features = engine.guarded(features)

    @functools.cached_property
    def benchmark_record(self) -> dict[str, Any]:
        return {}

    def _checked_level(self) -> Level:
        if self._level is None or not self._level.describes(self):
            self._level = _known(self) or _checked(self)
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
        made.spatial_shape = copied(self.spatial_shape)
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

    def find_indice_pair(self, key: object) -> Any:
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
            return self.replace_feature(first_features("addition", [self, other]) + other.features)
        return self.replace_feature(self.features + other)

    __radd__ = __add__


def register_tree(kind: type[SparseConvTensor], name: str) -> None:
    keys = "features", "indices"
    _trees.register(kind, name, keys, lambda x: (x.indices, x.spatial_shape, x.batch_size), kind)


register_tree(SparseConvTensor, "spconv.pytorch.SparseConvTensor")


def first_features(where: str, tensors: Sequence[SparseConvTensor]) -> Tensor:
    """Those of the first tensor, if all have the same rows."""
    first, features = tensors[0].indices, tensors[0].features
    for x in tensors[1:]:
        arguments.same_device(where, one=tensors[0].features, another=x.features)
        if x.indices is first:
            continue
        expected = f"{where}: expected tensors with the same indices in the same order"
        found = (
            "others.\nReturn to the first one's sites with SparseInverseConv3d and an indice_key."
        )
        if x.indices.shape[1] != first.shape[1] or not arguments.holds(
            x.indices.shape[0] == first.shape[0]
        ):
            raise ValueError(f"{expected}, found {found}")
        features = engine.unless(x.indices != first, features, expected, lambda: found)  # noqa: B023
    return features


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
