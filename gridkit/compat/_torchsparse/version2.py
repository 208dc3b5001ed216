"""TorchSparse 2.1: coordinates are batch, x, y, z, and count the cells of their own level."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gridkit.compat import _trees
from gridkit.compat._torchsparse import config as settings
from gridkit.compat._torchsparse import convolution, levels, tensor_cache
from gridkit.compat._torchsparse.helpers import (
    ONES,
    Size,
    centred,
    check_integers,
    flattened,
    make_ntuple,
    offsets,
    times,
    triple,
)
from gridkit.compat._torchsparse.levels import Level, Pairs
from gridkit.compat._torchsparse.points import hashed, trilinear_weights
from gridkit.compat._torchsparse.tensor import Sparse, batch_first, check_rows
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Rule, Sites, Window

Range = Integers | None  # The number of clouds, then of cells on each axis.
Config = Mapping[str, Any] | None


class SparseTensor(Sparse, is_a_pytree=True):
    _BATCH_IS_LAST = False

    def __init__(
        self, feats: Any, coords: Any, stride: Size = 1, spatial_range: Sequence[int] | None = None
    ) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range: Range = None
        if spatial_range is not None:
            self.spatial_range = make_ntuple(spatial_range, len(spatial_range))
        self._caches = tensor_cache.for_new_tensor()

    @staticmethod
    def _fresh(feats: Tensor, coords: Tensor, stride: Size) -> "SparseTensor":
        return SparseTensor(feats, coords, stride)

    def _with(self, feats: Tensor) -> "SparseTensor":
        return self._on(feats, self.coords, self.stride, self.spatial_range)

    def _joined(self, feats: Tensor) -> "SparseTensor":
        """TorchSparse forgets the range, so the next strided layer takes bounds from the sites."""
        return self._on(feats, self.coords, self.stride, None)

    def _on(self, feats: Tensor, coords: Tensor, stride: Integers, extent: Range) -> "SparseTensor":
        out = SparseTensor(feats, coords, stride, extent)
        out._caches = self._caches
        return out

    def dense(self) -> Tensor:
        return to_dense(self.feats, self.coords, self.spatial_range)


_trees.register(
    SparseTensor,
    "torchsparse.SparseTensor",
    ("feats", "coords"),
    lambda x: (x.coords, x.stride, x.spatial_range),
    SparseTensor,
)


def _checked_range(where: str, extent: Sequence[int] | None) -> Integers:
    if extent is None or len(extent) != 4:
        raise ValueError(
            f"{where}: expected a spatial_range of (batch size, X, Y, Z), found {extent}.\n"
            "Give it to the first SparseTensor."
        )
    return arguments.integers(where, "spatial_range", extent, 4, 0, engine.COORDINATE_LIMIT)


def to_dense(feats: Tensor, coords: Tensor, spatial_range: Sequence[int] | None) -> Tensor:
    """`[B, X, Y, Z, C]`."""
    check_rows("dense", SparseTensor(feats, coords))
    extent = _checked_range("dense", spatial_range)
    rows = engine.checked_coords(coords, shape=extent[1:], batch_size=extent[0])
    sites, _, firsts = engine.distinct(rows)
    grid = feats.new_zeros(*extent, feats.shape[1])
    return grid.index_put_(tuple(sites.long().unbind(1)), feats.index_select(0, firsts))


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum on the union of sites, which takes its caches from the tensor with more rows."""
    where = "generative_add"
    check_rows(where, a)
    check_rows(where, b)
    arguments.shaped(where, "feats", b.feats, "N", a.feats.shape[1])
    arguments.same_device(where, a=a.feats, b=b.feats)
    coords = batch_first(where, torch.cat([a.coords, b.coords]), batch_is_last=False)
    sites, rows, _ = engine.distinct(coords)
    total = engine.reduce_rows(torch.cat([a.feats, b.feats]), rows, sites.shape[0], "sum")
    order = engine.row_order(sites)
    # A trace cannot tell which is larger, and mostly it makes no difference.
    are_alike = a._caches is b._caches and (a.s, a.spatial_range) == (b.s, b.spatial_range)
    larger = a if are_alike or a.feats.shape[0] >= b.feats.shape[0] else b
    return larger._on(total[order], sites[order], larger.stride, larger.spatial_range)


@dataclass(frozen=True)
class _Geometry:
    size: Integers
    stride: Integers
    padding: Integers

    @staticmethod
    def of(where: str, kernel_size: Size, stride: Size, padding: Size) -> "_Geometry":
        size, step = triple(where, "kernel_size", kernel_size), triple(where, "stride", stride)
        return _Geometry(size, step, triple(where, "padding", padding, low=0))

    @property
    def padded_start(self) -> Integers:
        return tuple(-n for n in self.padding)

    def range_after(self, where: str, extent: Range) -> Range:
        """As for torch's dense layer."""
        if extent is None:
            return None
        clouds, *sides = _checked_range(where, extent)
        axes = zip(sides, self.size, self.stride, self.padding, strict=True)
        return clouds, *(max((n + 2 * pad - size) // step + 1, 0) for n, size, step, pad in axes)

    def windows(self, sites: Sites, extent: Range) -> Tensor:
        """The outputs whose windows hold a site, within `extent`, which is the output's range."""
        coords = levels.windows_over(sites, offsets(self.size, self.padded_start), self.stride)
        inputs, step = sites.coords[:, 1:], engine.integers(self.stride, coords)
        growth = [2 * pad - (size - 1) for size, pad in zip(self.size, self.padding, strict=True)]
        margin = engine.integers(growth, coords)
        lowest: Tensor | int = 0
        if settings.get_allow_negative_coordinates():
            lowest = torch.div(levels.least(inputs) - margin, step, rounding_mode="trunc")
        if extent is None:
            highest = (margin - levels.least(-inputs)) // step
        else:
            highest = engine.integers(extent[1:], coords) - 1
        return coords[((coords[:, 1:] >= lowest) & (coords[:, 1:] <= highest)).all(1)]

    def downsampled(self, sites: Sites, extent: Range, downsample_mode: str) -> Tensor:
        """The outputs in the kmap_mode "hashmap"."""
        if downsample_mode == "minkowski" or levels.are_cells(self.size, self.stride):
            return levels.cells_of(sites, self.stride)
        return self.windows(sites, extent)


def spdownsample(
    _coords: Tensor,
    stride: Size = 2,
    kernel_size: Size = 2,
    padding: Size = 0,
    spatial_range: Range = None,
    downsample_mode: str = "spconv",
) -> Tensor:
    where = "spdownsample"
    check_integers(where, "coords", _coords, "N", 4)
    mode = settings.checked_mode(where, "downsample_mode", downsample_mode)
    extent = None if spatial_range is None else _checked_range(where, spatial_range)
    sites = Level.given(where, _coords, batch_is_last=False).sites
    geometry = _Geometry.of(where, kernel_size, stride, padding)
    return engine.sorted_sites(geometry.downsampled(sites, extent, mode))


def _new_pairs(where: str, fine: Level, extent: Range, layer: _Geometry, config: Config) -> Pairs:
    on_the_fly = settings.mode_of(where, config, "kmap_mode") == "hashmap_on_the_fly"
    if config is None and (layer.stride != ONES or math.prod(layer.size) % 2 == 0):
        settings.check_setters_agree(where)  # The modes make no difference to other layers.
    after, start, coarse = layer.range_after(where, extent), centred(layer.size), fine
    if layer.stride != ONES:
        if on_the_fly:  # This mode does not read the downsample_mode.
            start, coords = layer.padded_start, layer.windows(fine.sites, after)
        else:
            mode = settings.mode_of(where, config, "downsample_mode")
            coords = layer.downsampled(fine.sites, after, mode)
        coarse = Level.made(engine.sorted_sites(coords), batch_is_last=False)
    elif on_the_fly and math.prod(layer.size) % 2 == 0:
        start = (0, 0, 0)
    # TorchSparse leaves the dilation out of the window, and its checkpoints have learnt that.
    window = Window.of(where, offsets(layer.size, start), layer.stride, ONES)
    return Pairs(fine, coarse, window, (extent, after))


def _generated_pairs(where: str, x: SparseTensor, layer: _Geometry, config: Config) -> Pairs:
    """TorchSparse spreads the inputs out by the stride, and convolves them onto new sites."""
    if (mode := settings.mode_of(where, config, "kmap_mode")) != "hashmap":
        raise ValueError(
            f'{where}: generative=True expected the kmap_mode "hashmap", found "{mode}".\n'
            "Set F.conv_config.get_default_conv_config().kmap_mode = 'hashmap'"
        )
    # The range shrinks as for a layer that is not transposed, and sites beyond it are moved in.
    after = layer.range_after(where, _checked_range(where, x.spatial_range))
    assert after is not None
    rows = levels.scaled(batch_first(where, x.coords, batch_is_last=False), layer.stride)
    fine, steps = Level.given(where, rows, False), offsets(layer.size, centred(layer.size))
    reached = fine.sites.reach(Rule.GENERATE, flattened(steps), ONES, ONES, None).coords
    last = engine.integers([engine.COORDINATE_LIMIT, *(side - 1 for side in after[1:])], reached)
    coords = engine.distinct(reached.minimum(last).clamp(min=0))[0]
    coarse = Level.made(engine.sorted_sites(coords), batch_is_last=False)
    return Pairs(fine, coarse, Window.of(where, steps, ONES, ONES), (x.spatial_range, after))


def _in_half(feats: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Any, Any]:
    """TorchSparse 2.1 computes in float16 if the features or the weight are in it."""
    dtypes = {getattr(operand, "dtype", None) for operand in (feats, weight)}
    if dtypes != {torch.float16, torch.float32}:
        return feats, weight, bias
    return feats.half(), weight.half(), None if bias is None else bias.half()


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    config: Config = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    """`training` only tells TorchSparse to prepare for the backward pass."""
    where = "conv3d"
    layer = _Geometry.of(where, kernel_size, stride, padding)
    name = (layer.size, layer.stride, triple(where, "dilation", dilation))
    is_pointwise = layer.size == layer.stride == ONES
    _check_generative(where, generative, transposed)
    convolution.check_input(where, input, is_pointwise)
    caches, level = input._caches, levels.stride_of(input)
    if is_pointwise:
        out = input._with(convolution.pointwise(where, input.feats, weight, bias))
        caches.cmaps.setdefault(level, (out.coords, out.spatial_range))
        return out

    given = _in_half(input.feats, weight, bias)
    feats, weight, bias = convolution.operands(where, *given, layer.size)
    if transposed:
        level = tuple(a // b for a, b in zip(level, layer.stride, strict=True))
    if generative:
        pairs = _generated_pairs(where, input, layer, config)
        target, extent = pairs.coarse, pairs.ranges[1]
        caches.kmaps = {}
        caches.cmaps.pop(level, None)
    elif transposed:
        pairs, feats = levels.earlier_pairs(where, input, feats, caches.kmaps, (level, *name))
        target, extent = pairs.fine, _first_range(caches, level, pairs)
    else:
        # The padding is not in the key: in TorchSparse too, the first layer's counts.
        fine, known = levels.level_of(where, input, caches.kmaps), caches.kmaps.get((level, *name))
        if known is None or known.fine is not fine:
            known = _new_pairs(where, fine, input.spatial_range, layer, config)
        pairs = caches.kmaps[(level, *name)] = known
        target, extent, level = pairs.coarse, pairs.ranges[1], times(level, layer.stride)
    levels.remember(caches.kmaps, level, target)
    feats = pairs.convolve(feats, weight, bias, transposed=transposed and not generative)
    coords = input.coords if pairs.fine is pairs.coarse else target.output_coords()
    caches.cmaps.setdefault(level, (coords, extent))
    return input._on(feats, coords, level, extent)


def _first_range(caches: tensor_cache.TensorCache, level: Integers, pairs: Pairs) -> Range:
    """A transposed layer restores the range that its level had first, even after a `cat`."""
    first = caches.cmaps.get(level)  # Programs also put bare coordinates here.
    return first[1] if isinstance(first, tuple) else pairs.ranges[0]


def _check_generative(where: str, generative: bool, transposed: bool) -> None:
    if generative and not transposed:
        raise ValueError(f"{where}: generative=True expected transposed=True, found False.")


class Conv3d(convolution.Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Config = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, transposed)
        _check_generative("Conv3d", generative, transposed)
        self.generative, self._config = generative, config
        asked = triple("Conv3d", "padding", padding, low=0)
        self.padding = tuple(
            size // 2 if size % 2 and step == 1 else pad
            for size, step, pad in zip(self.kernel_size, self.stride, asked, strict=True)
        )
        self._add_parameters(is_matrix=self.kernel_size == self.stride == ONES, bias=bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(
            input,
            self.kernel,
            self.kernel_size,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self._config,
            self.transposed,
            self.generative,
        )


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    return hashed(coords, offsets, batch_is_last=False)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Takes and returns `[N, 8]`."""
    check_integers("calc_ti_weights", "idx_query", idx_query, "N", 8)
    return trilinear_weights(coords, idx_query, scale)
