"""spconv's convolution and pooling layers."""

import itertools
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gridkit.compat._names import refuse
from gridkit.compat._spconv import algorithms
from gridkit.compat._spconv.algorithms import ConvAlgo
from gridkit.compat._spconv.containers import SparseModule
from gridkit.compat._spconv.functional import get_conv_output_size, get_deconv_output_size
from gridkit.compat._spconv.tensor import Level, SparseConvTensor, Step, check_tensor, whole
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import COORDINATE_LIMIT, Rule, Window


class SlidingModule(SparseModule):
    """What spconv's convolutions and poolings share."""

    _made_from: tuple[int, ...] = ()  # The settings of `_window`.
    algo: object = None

    def __init__(
        self,
        ndim: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        indice_key: object,
        record_voxel_count: bool = False,
        name: str | None = None,
        subm: bool = False,
    ) -> None:
        super().__init__(name)
        where = type(self).__name__
        if record_voxel_count:
            refuse(where, "record_voxel_count", "Read len(output.features) in a forward hook.")
        self.ndim = arguments.integer(where, "ndim", ndim, high=4)
        self.kernel_size: list[int] = kernel_size
        self.stride: list[int] = stride
        self.padding: list[int] = padding
        self.dilation: list[int] = dilation
        self.indice_key, self.subm = indice_key, subm
        self._make_window()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("kernel_size", "stride", "padding", "dilation"):
            least = 0 if name == "padding" else 1
            value = engine.sizes(type(self).__name__, name, value, self.ndim, least)
        super().__setattr__(name, value)

    def _settings(self) -> tuple[int, ...]:
        return *self.kernel_size, *self.stride, *self.padding, *self.dilation, self.subm

    def _make_window(self) -> None:
        where, ndim = type(self).__name__, self.ndim
        stride, start = self.stride, [-pad for pad in self.padding]
        if self.subm:
            if any(size % 2 == 0 for size in self.kernel_size):
                raise ValueError(f"{where}: expected an odd kernel_size, found {self.kernel_size}.")
            axes = zip(self.kernel_size, self.dilation, strict=True)
            stride, start = [1] * ndim, [-(size // 2) * gap for size, gap in axes]
        steps = list(itertools.product(*map(range, self.kernel_size)))
        self._window = Window.of(where, steps, stride, self.dilation, start)
        self._made_from = self._settings()

    def _follow_settings(self) -> None:
        """spconv reads them at each call, so programs assign to them and change them in place."""
        if self._settings() != self._made_from:
            self._make_window()

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _is_native(self) -> bool:
        return algorithms.is_native(self.algo, self._window.volume)

    def _sorts_rows(self, coords: Tensor) -> bool:
        return algorithms.sorts_rows(self._is_native(), coords.is_cuda)

    def _reach(self, level: Level, rule: Rule, shape: list[int]) -> Level:
        if not all(
            arguments.holds(n >= 1) and arguments.holds(n <= COORDINATE_LIMIT) for n in shape
        ):
            raise ValueError(
                f"{type(self).__name__}: expected an output shape from 1 to 2^30, but the input's "
                f"{level.sites.shape} gives {shape}.\nChange spatial_shape, or the padding."
            )
        window, sites = self._window, level.sites
        reached = sites.reach(int(rule), window.offsets, window.stride, sites.stride, tuple(shape))
        return Level(reached.in_row_order() if self._sorts_rows(level.indices) else reached)

    def _coarser(self, x: SparseConvTensor, level: Level) -> Level:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self._reach(level, Rule.WINDOW, get_conv_output_size(x.spatial_shape, *window))

    def _finer(self, x: SparseConvTensor, level: Level, output_padding: list[int]) -> Level:
        window = self.kernel_size, self.stride, self.padding, self.dilation, output_padding
        return self._reach(level, Rule.GENERATE, get_deconv_output_size(x.spatial_shape, *window))

    def _step(self, before: Level, after: Level, transposed: bool = False) -> Step:
        return Step(
            before=before,
            after=after,
            out_spatial_shape=list(after.sites.shape or ()),
            window=self._window,
            kernel_size=list(self.kernel_size),
            stride=list(self.stride),
            padding=list(self.padding),
            dilation=list(self.dilation),
            transposed=transposed,
            is_subm=self.subm,
        )

    def _keyed(
        self, out: SparseConvTensor, before: Level, after: Level, transposed: bool = False
    ) -> SparseConvTensor:
        if self.indice_key is None:
            return out
        known = out.indice_dict.get(self.indice_key)
        # A submanifold layer leaves its level's first entry, and one that may still be undone.
        if self.subm and isinstance(known, Step) and (known.before is before or not known.is_subm):
            return out
        out.indice_dict = out.indice_dict | {self.indice_key: self._step(before, after, transposed)}
        return out


def checked_groups(layer: Any, groups: int) -> int:
    """spconv itself takes only 1. More are as in torch's layers."""
    where = type(layer).__name__
    groups = arguments.integer(where, "groups", groups)
    if layer.in_channels % groups or layer.out_channels % groups:
        raise ValueError(
            f"{where}: expected groups that divide {layer.in_channels} and {layer.out_channels} "
            f"channels, found {groups}."
        )
    return groups


class SparseConvolution(SlidingModule):
    """The weight is `[Cout, *kernel_size, Cin]`, or `[*kernel_size, Cout, Cin]` for a Native layer
    of 2.1, with the Cin of one group. `fp32_accum` has no effect: no sum is narrower than float32.
    """

    bias: nn.Parameter | None
    _kernel_first = False

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: object = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **others: object,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(ndim, *window, indice_key, record_voxel_count, name, subm)
        where = type(self).__name__
        for other in others:
            instead = "Add the activation as a layer." if "act_" in other else "Leave it out."
            refuse(where, f"the argument {other}", instead)
        self.in_channels = arguments.integer(where, "in_channels", in_channels)
        self.out_channels = arguments.integer(where, "out_channels", out_channels)
        self.output_padding = engine.sizes(where, "output_padding", output_padding, ndim, 0)
        self.groups = checked_groups(self, groups)
        self.transposed, self.inverse, self.algo = transposed, inverse, algo
        if algo is None and large_kernel_fast_algo and self._window.volume <= 128:
            self.algo = ConvAlgo.MaskImplicitGemm
        if algorithms.stores_kernel_first(where, self._is_native()):
            self._kernel_first = True
        self.conv1x1 = self._window.volume == 1 and max(self._window.stride) == 1
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"{where}: expected no padding for a kernel of 1, found {padding}.")
        self.weight = nn.Parameter(torch.empty(self._stored_shape(), device=device, dtype=dtype))
        offset = nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None
        self.register_parameter("bias", offset)
        self.reset_parameters()

    def _stored_shape(self) -> tuple[int, ...]:
        group_in = self.in_channels // self.groups
        if self._kernel_first:
            return *self.kernel_size, self.out_channels, group_in
        return self.out_channels, *self.kernel_size, group_in

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self._window.volume * self.in_channels // self.groups)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def _operands(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        where, stored = type(self).__name__, self.weight
        stored_shape = self._stored_shape()
        if stored.shape != stored_shape:
            arguments.shaped(where, "a weight", stored, *stored_shape)
        shape = self._window.volume, self.in_channels // self.groups, self.out_channels
        # spconv reads the same memory as [Cin, Cout] where it needs no map.
        if self.conv1x1 and self.groups == 1:
            weight = stored.reshape(shape)
        elif self._kernel_first:
            weight = stored.flatten(0, -3).mT
        else:
            weight = stored.flatten(1, -2).permute(1, 2, 0)
        return engine.operands(where, features, weight, self.bias, shape, self.groups)

    def _undone(self, x: SparseConvTensor) -> Step:
        where, step = type(self).__name__, x.find_indice_pair(self.indice_key)
        if not isinstance(step, Step) or step.is_subm:
            entries = x.indice_dict.items()
            keys = [key for key, known in entries if isinstance(known, Step) and not known.is_subm]
            raise ValueError(
                f"{where}: expected the indice_key of an earlier SparseConv or pooling layer, one "
                f"of {keys}, found {self.indice_key!r}.\nGive both the same key."
            )
        sides = zip(step.out_spatial_shape, whole(x.spatial_shape), strict=False)
        if step.kernel_size != self.kernel_size or not all(
            arguments.holds(a == b) for a, b in sides
        ):
            raise ValueError(
                f"{where}: expected the kernel_size {step.kernel_size} and the spatial_shape "
                f"{step.out_spatial_shape} of {self.indice_key!r}, found {self.kernel_size} and "
                f"{x.spatial_shape}.\nUndo the layers in the reverse order."
            )
        return step

    def forward(self, input: SparseConvTensor, add_input: None = None) -> SparseConvTensor:
        if add_input is not None:
            refuse(type(self).__name__, "add_input", "Add it to the output with +.")
        return self._with_tail(input, None)

    def _with_tail(self, input: SparseConvTensor, tail: engine.Tail | None) -> SparseConvTensor:
        check_tensor(type(self).__name__, input, self.ndim)
        self._follow_settings()
        if self.conv1x1:
            if max(self._window.stride) > 1 or (any(self.padding) and not self.subm):
                instead = "Make a new layer: spconv lays out such weights in another way."
                refuse(type(self).__name__, "a later stride or padding for a kernel of 1", instead)
            out = engine.convolve_rows(*self._operands(input.features))
            return input.replace_feature(out if tail is None else tail.applied(out))
        level = input._checked_level()
        operands = self._operands(level.merged(input.features))
        if self.subm:
            link = self._window.link(level.sites, level.sites)
            if level.rows is None:
                out = engine.convolve(link, *operands, tail)
            else:
                out = level.repeated(engine.convolve(link, *operands), tail)
            return self._keyed(input.replace_feature(out), level, level)
        if self.inverse:
            step = self._undone(input)
            before = step.before
            if before.rows is None:
                out = step.follow(level, before, *operands, tail, back=True)
            else:
                out = before.repeated(step.follow(level, before, *operands, back=True), tail)
            return input._on(before.current(), out)
        if self.transposed:
            fine = self._finer(input, level, self.output_padding)
            link = self._window.link(fine.sites, level.sites)
            out = engine.convolve_back(link, *operands, tail)
            return self._keyed(input._on(fine, out), level, fine, transposed=True)
        coarse = self._coarser(input, level)
        out = engine.convolve(self._window.link(level.sites, coarse.sites), *operands, tail)
        return self._keyed(input._on(coarse, out), level, coarse)


engine.TAILED_FORWARDS.add(SparseConvolution.forward)


def is_sparse_conv(module: object) -> bool:
    return isinstance(module, SparseConvolution)


class _Conv(SparseConvolution):
    _NDIM: ClassVar[int]
    _KIND: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: object = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        first = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        options |= {"indice_key": indice_key, "algo": algo, **self._KIND}
        super().__init__(self._NDIM, *first, **options)


class _InverseConv(SparseConvolution):
    _NDIM: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: object,
        bias: bool = True,
        algo: object = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        for name in {"stride", "padding", "dilation"} & set(options):
            refuse(type(self).__name__, name, "Leave it out: the layer that is undone gives it.")
        options |= {"indice_key": indice_key, "bias": bias, "algo": algo, "inverse": True}
        super().__init__(self._NDIM, in_channels, out_channels, kernel_size, **options)


class _Pool(SlidingModule):
    _NDIM: ClassVar[int]
    _HOW: ClassVar[str]
    _starts_from_zero = False  # A stored model without it was trained on the true maximum.

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: object = None,
        algo: object = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self._NDIM, *window, indice_key, record_voxel_count, name)
        self.algo = algo
        # spconv's maximum starts from 0, on every device and with every algorithm.
        self._starts_from_zero = self._HOW == "max"

    def _is_native(self) -> bool:
        return algorithms.is_native(self.algo, self._window.volume, fast_up_to=128)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(type(self).__name__, input, self.ndim)
        self._follow_settings()
        level = input._checked_level()
        coarse = self._coarser(input, level)
        link = self._window.link(level.sites, coarse.sites)
        out = engine.pool(link, level.merged(input.features), self._HOW)
        if self._starts_from_zero:
            out = out.clamp(min=0)
        return self._keyed(input._on(coarse, out), level, coarse)


def family(stem: str, base: type, **fields: object) -> dict[str, type]:
    """The layers for 1 to 4 axes, in the module of their base."""
    classes = {}
    for axes in range(1, 5):
        name = f"{stem}{axes}d"
        classes[name] = type(
            name, (base,), {"__module__": base.__module__, "_NDIM": axes, **fields}
        )
    return classes


CONVOLUTIONS = {
    **family("SparseConv", _Conv),
    **family("SubMConv", _Conv, _KIND={"subm": True}),
    **family("SparseConvTranspose", _Conv, _KIND={"transposed": True}),
    **family("SparseInverseConv", _InverseConv),
}
POOLS = {
    **family("SparseMaxPool", _Pool, _HOW="max"),
    **family("SparseAvgPool", _Pool, _HOW="mean"),
}
globals().update(CONVOLUTIONS | POOLS)  # Where pickle looks for them.
