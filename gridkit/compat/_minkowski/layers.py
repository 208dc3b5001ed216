"""MinkowskiEngine's convolution and pooling layers."""

import math
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gridkit.compat import _settings
from gridkit.compat._minkowski.keys import CoordinateMapKey, coarser_stride, finer_stride
from gridkit.compat._minkowski.options import ConvolutionMode, PoolingMode, mode_of
from gridkit.compat._minkowski.regions import KernelGenerator
from gridkit.compat._minkowski.rows import check_rows
from gridkit.compat._minkowski.tensor import SparseTensor, on_key
from gridkit.compat._names import refuse, renamed
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Link, Window


def _get_coordinate_map_key(
    input: SparseTensor,
    coordinates: Any = None,
    tensor_stride: Any = 1,
    expand_coordinates: bool = False,
) -> CoordinateMapKey:
    """The key of a layer's `coordinates`, or a blank one. Programs' own layers import this."""
    if coordinates is None or expand_coordinates:
        return CoordinateMapKey(input.D + 1)
    return _key_of("_get_coordinate_map_key", input, coordinates, tensor_stride)


def _key_of(where: str, x: SparseTensor, target: Any, stride: Any) -> CoordinateMapKey:
    if isinstance(target, SparseTensor):
        x._check_manager(where, target)
        return target._key
    if isinstance(target, CoordinateMapKey):
        return target
    arguments.tensor(where, "coordinates", target)
    return x._manager.insert_and_map(target.to(x.device), stride)[0]


def route(
    where: str, x: SparseTensor, window: Window, target: Any, transposed: bool, expand: bool
) -> tuple[CoordinateMapKey, Link]:
    """The output's key, and the pairs that lead there. `target` is a layer's `coordinates`."""
    manager, device = x._manager, x._F.device
    sites = manager._sites(x._key, device)
    if target is not None:
        if transposed:
            stride = finer_stride(where, sites.stride, window.stride)
        else:
            stride = coarser_stride(sites.stride, window.stride)
        key = _key_of(where, x, target, stride)
        if key._stride != stride:
            raise ValueError(
                f"{where}: expected coordinates of tensor_stride {list(stride)}, found "
                f"{key.get_tensor_stride()}."
            )
    elif transposed:
        key = manager._finer(where, sites, window, expand)
    elif expand:
        key = manager._expanded(sites, window)
    else:
        key = manager._strided(x._key, sites, window.stride)
    other = sites if key is x._key else manager._sites(key, device)
    if transposed:
        return key, window.link(fine=other, coarse=sites)
    return key, window.link(fine=sites, coarse=other)


class MinkowskiModuleBase(nn.Module):
    pass


class _RegionLayer(MinkowskiModuleBase):
    """A layer whose window is the region of a KernelGenerator."""

    is_transpose: ClassVar[bool] = False
    _made_from: tuple[int, ...] = ()  # The settings of `_window`.

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any,
        generator: KernelGenerator | None,
        dimension: int | None,
        expand: bool = False,
    ) -> None:
        super().__init__()
        where = type(self).__name__
        if generator is None:
            generator = KernelGenerator(
                kernel_size,
                stride,
                dilation,
                expand_coordinates=expand,
                dimension=dimension,
                _where=where,
            )
        elif dimension not in (None, -1, generator.dimension):
            raise ValueError(
                f"{where}: expected the generator's dimension, {generator.dimension}, found "
                f"{dimension}."
            )
        self.kernel_generator, self.dimension = generator, generator.dimension
        self.kernel_size, self.kernel_volume = generator.kernel_size, generator.kernel_volume
        self.stride = self._agreed("stride", stride, generator.stride)
        self.dilation = self._agreed("dilation", dilation, generator.dilation)
        self._expand = expand
        self._follow_settings()

    def __setattr__(self, name: str, value: Any) -> None:
        where, is_set = type(self).__name__, name in vars(self)
        if is_set and name in ("stride", "dilation", "kernel_size"):
            value = engine.sizes(where, name, value, self.dimension)
        if is_set and name in ("kernel_size", "kernel_generator") and value != vars(self)[name]:
            refuse(where, f"changing {name}", "Make a new layer.")
        super().__setattr__(name, value)

    def _follow_settings(self) -> None:
        """Programs assign to the stride and the dilation, and change them in place."""
        settings = *self.stride, *self.dilation
        if settings != self._made_from:
            pools = not isinstance(self, _Weighted)
            self._window = self.kernel_generator._window(self.stride, self.dilation, pools)
            self._made_from = settings

    def _agreed(self, name: str, given: Any, generated: list[int]) -> list[int]:
        """0.4 follows the layer's argument, and 0.5 the generator's."""
        own = engine.sizes(type(self).__name__, name, given, self.dimension)
        older = _settings.minkowski_version == "0.4"
        used = own if older else generated
        if own != generated and (older or max(own) > 1):
            warnings.warn(
                f"{type(self).__name__}: the layer has {name} {own} and its kernel_generator "
                f"{generated}. As in {_settings.minkowski_version}, {used} is used.",
                stacklevel=2,
            )
        return used

    def extra_repr(self) -> str:
        region = f"{self.kernel_generator.region_type.name}, kernel_size={self.kernel_size}"
        return f"{region}, stride={self.stride}, dilation={self.dilation}"

    def _check(self, x: SparseTensor) -> None:
        self._follow_settings()
        check_rows(type(self).__name__, x, SparseTensor)
        if x._F.dtype not in arguments.FLOATS or x._F.dim() != 2:
            arguments.floats(type(self).__name__, "features", x._F, "N", "C")
        if self.dimension != x._manager.D:
            raise ValueError(
                f"{type(self).__name__}: expected coordinates with a batch index and "
                f"{self.dimension} axes, found {x.D + 1} columns.\nPass dimension={x.D}, or add "
                "the batch column with utils.batched_coordinates."
            )

    def _route(self, x: SparseTensor, target: Any) -> tuple[CoordinateMapKey, Link]:
        return route(type(self).__name__, x, self._window, target, self.is_transpose, self._expand)


class _Weighted(_RegionLayer):
    bias: nn.Parameter | None

    def _make_weights(self, channels: tuple[int, int], shape: tuple[int, ...], bias: bool) -> None:
        self.in_channels, self.out_channels = channels
        self.kernel = nn.Parameter(torch.empty(shape))
        self._stored, self.has_bias = shape, bool(bias)
        self.register_parameter("bias", nn.Parameter(torch.empty(1, shape[-1])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if self.is_transpose or is_transpose else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_volume)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"

    def _operands(self, x: SparseTensor, groups: int = 1) -> tuple[Tensor, Tensor, Tensor | None]:
        where = type(self).__name__
        self._check(x)
        kernel, bias = self.kernel, self.bias
        if kernel.shape != self._stored:
            arguments.shaped(where, "a kernel", kernel, *self._stored)
        shape = self.kernel_volume, self.in_channels // groups, self.out_channels
        weight = kernel if self._stored == shape else kernel.reshape(shape)
        flat_bias = None if bias is None else bias.flatten()
        return engine.operands(where, x._F, weight, flat_bias, shape, groups)


class MinkowskiConvolutionBase(_Weighted):
    """The kernel is `[K, Cin, Cout]`, or `[Cin, Cout]` for size 1 with stride 1.

    `convolution_mode` chooses among MinkowskiEngine's algorithms, and has no effect.
    """

    convolution_mode = ConvolutionMode.DEFAULT

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: object = None,
        dimension: int | None = None,
        **older: Any,
    ) -> None:
        where = type(self).__name__
        if "region_type" in older:
            refuse(where, "region_type", "Pass kernel_generator=KernelGenerator(region_type=...).")
        if dimension is None and type(expand_coordinates) is int:  # The order of 0.4.
            dimension, expand_coordinates = expand_coordinates, False
        elif dimension is None and type(convolution_mode) is int:
            dimension = convolution_mode
        bias, expand = renamed(where, older, has_bias=bias, generate_new_coords=expand_coordinates)
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension, expand)
        # As in MinkowskiEngine, the layer overrules its generator, which the functions then read.
        self.kernel_generator.expand_coordinates = expand
        channels = (
            arguments.integer(where, "in_channels", in_channels),
            arguments.integer(where, "out_channels", out_channels),
        )
        self.use_mm = self.kernel_volume == 1 and max(self.stride) == 1
        shape = channels if self.use_mm else (self.kernel_volume, *channels)
        self._make_weights(channels, shape, bias)

    def forward(
        self, input: SparseTensor, coordinates: Any = None, coords: Any = None
    ) -> SparseTensor:
        return self._with_tail(input, None, coords if coordinates is None else coordinates)

    def _with_tail(
        self, input: SparseTensor, tail: engine.Tail | None, target: Any = None
    ) -> SparseTensor:
        features, weight, bias = self._operands(input)
        # For a kernel of 1, only 0.4 looks at the output's coordinates.
        stays = target is None or _settings.minkowski_version != "0.4"
        if self.use_mm and stays and max(self.stride) == 1:
            out = engine.convolve_rows(features, weight, bias)
            return input._with(out if tail is None else tail.applied(out))
        key, link = self._route(input, target)
        function = engine.convolve_back if self.is_transpose else engine.convolve
        return on_key(function(link, features, weight, bias, tail), key, input._manager)


engine.TAILED_FORWARDS.add(MinkowskiConvolutionBase.forward)


class MinkowskiConvolution(MinkowskiConvolutionBase):
    pass


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    is_transpose = True

    def __init__(self, *args: Any, **options: Any) -> None:
        # Its arguments are the others', without expand_coordinates.
        options |= dict(zip(("convolution_mode", "dimension"), args[7:], strict=False))
        options["expand_coordinates"] = True
        super().__init__(*args[:7], **options)


class MinkowskiChannelwiseConvolution(_Weighted):
    """The kernel is `[K, C]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
        **older: Any,
    ) -> None:
        where = type(self).__name__
        (bias,) = renamed(where, older, has_bias=bias)
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        channels = arguments.integer(where, "in_channels", in_channels)
        self._make_weights((channels, channels), (self.kernel_volume, channels), bias)

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        operands = self._operands(input, self.in_channels)
        key, link = self._route(input, coords)
        return on_key(engine.convolve(link, *operands), key, input._manager)


class MinkowskiDepthwiseConvolution(MinkowskiChannelwiseConvolution):
    """The channelwise layer's name in a fork of MinkowskiEngine."""


class _Pooling(_RegionLayer):
    _HOW: ClassVar[str]

    @property
    def pooling_mode(self) -> PoolingMode:
        return mode_of(self._HOW, "LOCAL")

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)

    def forward(
        self, input: SparseTensor, coordinates: Any = None, coords: Any = None
    ) -> SparseTensor:
        self._check(input)
        key, link = self._route(input, coords if coordinates is None else coordinates)
        return on_key(engine.pool(link, input.F, self._HOW), key, input._manager)


class MinkowskiMaxPooling(_Pooling):
    _HOW = "max"


class MinkowskiSumPooling(_Pooling):
    _HOW = "sum"


class MinkowskiAvgPooling(_Pooling):
    _HOW = "mean"


class MinkowskiPoolingTranspose(_RegionLayer):
    is_transpose = True
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING  # As MinkowskiEngine says, though it sums too.

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        if dimension is None and type(expand_coordinates) is int:  # The order of 0.4.
            dimension, expand_coordinates = expand_coordinates, False
        expand = expand_coordinates or getattr(kernel_generator, "expand_coordinates", False)
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension, expand)

    def forward(
        self, input: SparseTensor, coordinates: Any = None, coords: Any = None
    ) -> SparseTensor:
        self._check(input)
        key, link = self._route(input, coords if coordinates is None else coordinates)
        return on_key(engine.pool_back(link, input.F), key, input._manager)
