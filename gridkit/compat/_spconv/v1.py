"""spconv 1.2.1's tensor and layers, where they compute something else than spconv 2's."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gridkit.compat._spconv import containers, tensor
from gridkit.compat._spconv.functional import get_conv_output_size, get_deconv_output_size
from gridkit.compat._spconv.layers import SlidingModule, checked_groups, family
from gridkit.compat._spconv.tensor import Step, check_tensor
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Window


class ConvAlgo(enum.Enum):
    """Has no effect."""

    Native = 0
    Batch = 1
    BatchGemmGather = 2


@dataclasses.dataclass(frozen=True)
class Entry:
    """A step as the tuple in spconv 1's `indice_dict`. Its pairs are listed only when read."""

    _FIELDS = ("out_indices", "indices", "indice_pairs", "pair_counts", "spatial_shape")

    step: Step

    def __len__(self) -> int:
        return len(self._FIELDS)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self.step, field) for field in self._FIELDS)

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return tuple(getattr(self.step, field) for field in self._FIELDS[at])
        return getattr(self.step, self._FIELDS[at])


class SparseConvTensor(tensor.SparseConvTensor, is_a_pytree=True):
    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Tensor | None = None,
    ) -> None:
        super().__init__(features, indices, spatial_shape, batch_size, grid)
        # Programs go on to do arithmetic with an array.
        if isinstance(spatial_shape, np.ndarray) and spatial_shape.ndim == 1:
            self.spatial_shape = spatial_shape.astype(np.int64)  # type: ignore[assignment]

    @property
    def sparity(self) -> float:
        """The share of the cells that have a row, in spconv's spelling."""
        return self.indices.shape[0] / max(1, self.spatial_size * self.batch_size)


tensor.register_tree(SparseConvTensor, "spconv.SparseConvTensor")


class SparseSequential(containers.SparseSequential):
    """A layer that is no SparseModule replaces the features of the very tensor that it is given."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__(*args, **kwargs)
        self.sparity_dict: dict[str, float] = {}

    def _with_features(self, input: Any, features: Tensor) -> Any:
        input.features = engine.guarded(features)
        return input

    def _before_sparse(self, at: int, input: Any) -> None:
        if not torch.compiler.is_compiling():
            self.sparity_dict[list(self._modules)[at]] = input.sparity


class _Sliding(SlidingModule):
    def _sorts_rows(self, coords: Tensor) -> bool:
        """spconv 1 always does on CUDA, and programs for it cut the rows into clouds by count."""
        return True

    def _make_window(self) -> None:
        """A submanifold window starts at `-(size // 2)` whatever its dilation."""
        super()._make_window()
        if self.subm and max(self.dilation) > 1:
            axes = zip(self.kernel_size, self.dilation, strict=True)
            shift = [(size // 2) * (gap - 1) for size, gap in axes] * self._window.volume
            offsets = tuple(n + more for n, more in zip(self._window.offsets, shift, strict=True))
            if any(shift):
                self._window = Window(offsets, self._window.stride, mirror=())

    def _new_step(self, x: tensor.SparseConvTensor, output_padding: list[int] | None) -> Step:
        """A layer is transposed if it has an `output_padding`."""
        level = x._checked_level()
        if self.subm:
            return self._step(level, level)
        if output_padding is None:
            return self._step(level, self._coarser(x, level))
        return self._step(level, self._finer(x, level, output_padding), transposed=True)


class SparseConvolution(_Sliding):
    """The weight is `[*kernel_size, Cin / groups, Cout]`. `fused_bn`, `use_hash` and `algo` only
    choose spconv's algorithms, and have no effect."""

    bias: nn.Parameter | None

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
        fused_bn: bool = False,
        use_hash: bool = False,
        algo: object = ConvAlgo.Native,
    ) -> None:
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, subm=subm)
        where = type(self).__name__
        self.in_channels = arguments.integer(where, "in_channels", in_channels)
        self.out_channels = arguments.integer(where, "out_channels", out_channels)
        self.output_padding = engine.sizes(where, "output_padding", output_padding, ndim, 0)
        self.groups = checked_groups(self, groups)
        self.transposed, self.inverse = transposed, inverse
        self.fused_bn, self.use_hash, self.algo = fused_bn, use_hash, algo
        self.conv1x1 = self._window.volume == 1
        shape = *self.kernel_size, self.in_channels // self.groups, self.out_channels
        self.weight = nn.Parameter(torch.empty(shape))
        offset = nn.Parameter(torch.empty(self.out_channels)) if bias else None
        self.register_parameter("bias", offset)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # torch takes all axes but the first for the fan-in. That is wrong here, and is spconv's.
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self._window.volume * self.in_channels // self.groups)
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def _operands(self, features: Tensor, volume: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """With the weight's first `volume` rows, which are fewer than all on a smaller window."""
        where = type(self).__name__
        channels = self.in_channels // self.groups, self.out_channels
        if self.weight.shape != (*self.kernel_size, *channels):
            arguments.shaped(where, "a weight", self.weight, *self.kernel_size, *channels)
        weight = self.weight.flatten(0, -3)
        if volume < len(weight):
            weight = weight[:volume]
        return engine.operands(where, features, weight, self.bias, (volume, *channels), self.groups)

    def _step_for(self, x: tensor.SparseConvTensor) -> Step:
        """A key that is known gives its first layer's sites and window to every later layer."""
        key = self.indice_key
        entry = None if key is None else x.indice_dict.get(key)
        if isinstance(entry, Entry):
            self._check_reuse(x, entry.step)
            return entry.step
        if self.inverse or entry is not None:
            keys = [name for name, known in x.indice_dict.items() if isinstance(known, Entry)]
            raise ValueError(
                f"{type(self).__name__}: expected the indice_key of an earlier layer, one of "
                f"{keys}, found {key!r}.\nGive both the same key."
            )
        step = self._new_step(x, self.output_padding if self.transposed else None)
        if key is not None:
            x.indice_dict[key] = Entry(step)  # The input has it too, as the dict is shared.
        return step

    def _check_reuse(self, x: tensor.SparseConvTensor, step: Step) -> None:
        """Refuses only what makes spconv read or write past its arrays."""
        rows = (step.after if self.inverse else step.before).indices.shape[0]
        volume, needed = self._window.volume, step.window.volume
        if not arguments.holds(x.features.shape[0] == rows):
            expected, found = f"{rows} rows", f"{len(x.features)}"
        elif volume < needed or (self.inverse and volume != needed):
            expected, found = f"a kernel as large as {step.kernel_size}", f"{self.kernel_size}"
        elif self.subm and not step.is_subm:
            expected, found = "a layer that is not submanifold", "one that is"
        else:
            return
        advice = "Undo the layers in the reverse order" if self.inverse else "Give it its own key"
        raise ValueError(
            f"{type(self).__name__}: for the pairs of the indice_key {self.indice_key!r}, expected "
            f"{expected}, found {found}.\n{advice}."
        )

    def _out_shape(self, x: tensor.SparseConvTensor) -> list[int]:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        if self.subm:
            return tensor.copied(x.spatial_shape)
        if self.transposed:
            return get_deconv_output_size(x.spatial_shape, *window, self.output_padding)
        return get_conv_output_size(x.spatial_shape, *window)

    def forward(self, input: tensor.SparseConvTensor) -> tensor.SparseConvTensor:
        return self._with_tail(input, None)

    def _with_tail(
        self, input: tensor.SparseConvTensor, tail: engine.Tail | None
    ) -> tensor.SparseConvTensor:
        check_tensor(type(self).__name__, input, self.ndim)
        self._follow_settings()
        if self.conv1x1:  # Whatever the stride and the padding.
            out = engine.convolve_rows(*self._operands(input.features, 1))
            return input.replace_feature(out if tail is None else tail.applied(out))
        step = self._step_for(input)
        if self.subm and max(step.dilation) > 1:
            step = _with_own_row_in_the_middle(step)
        source, target = (step.after, step.before) if self.inverse else (step.before, step.after)
        arguments.same_device(type(self).__name__, features=input.features, pairs=source.indices)
        operands = self._operands(source.merged(input.features), step.window.volume)
        if (self.inverse or step.is_subm) and target.rows is not None:
            out = target.repeated(step.follow(source, target, *operands, back=self.inverse), tail)
        else:
            out = step.follow(source, target, *operands, tail, back=self.inverse)
        if self.subm and input.indices is target.indices:
            return input.replace_feature(out)
        made = input._on(target.current(), out)
        if not self.inverse:  # The shape is the layer's own, even on another layer's sites.
            made.spatial_shape = self._out_shape(input)
        return made


engine.TAILED_FORWARDS.add(SparseConvolution.forward)


def _with_own_row_in_the_middle(step: Step) -> Step:
    """spconv applies the weight's middle row to the site itself, even in a dilated window."""
    window, axes = step.window, len(step.kernel_size)
    middle = window.volume // 2 * axes
    offsets = (*window.offsets[:middle], *[0] * axes, *window.offsets[middle + axes :])
    return dataclasses.replace(step, window=dataclasses.replace(window, offsets=offsets))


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
        use_hash: bool = False,
        algo: object = ConvAlgo.Native,
    ) -> None:
        first = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        options = {"indice_key": indice_key, "use_hash": use_hash, "algo": algo, **self._KIND}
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
        algo: object = ConvAlgo.Native,
    ) -> None:
        first = self._NDIM, in_channels, out_channels, kernel_size
        super().__init__(*first, bias=bias, inverse=True, indice_key=indice_key, algo=algo)


class SparseMaxPool(_Sliding):
    """The maximum is never below 0, as spconv 1 starts from zeros on every device."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        subm: bool = False,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, None, subm=subm)

    def forward(self, input: tensor.SparseConvTensor) -> tensor.SparseConvTensor:
        check_tensor(type(self).__name__, input, self.ndim)
        self._follow_settings()
        level = input._checked_level()
        after = level if self.subm else self._coarser(input, level)
        link = self._window.link(level.sites, after.sites)
        out = engine.pool(link, level.merged(input.features), "max").clamp(min=0)
        return input._on(after, after.repeated(out))


class _MaxPool(SparseMaxPool):
    _NDIM: ClassVar[int]

    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1
    ) -> None:
        super().__init__(self._NDIM, kernel_size, stride, padding, dilation)


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Any,
    ksize: Any = 3,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    out_padding: Any = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Tensor | None = None,
    use_hash: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output's indices, the pairs and their counts."""
    axes = engine.check_coords("get_indice_pairs", "indices", indices)
    x = SparseConvTensor(indices[:, :0], indices, spatial_shape, batch_size)
    more = engine.sizes("get_indice_pairs", "out_padding", out_padding, axes, 0)
    layer = _Sliding(axes, ksize, stride, padding, dilation, None, subm=subm)
    step = layer._new_step(x, more if transpose else None)
    return step.out_indices, step.indice_pairs, step.pair_counts


CONVOLUTIONS = {
    **family("SparseConv", _Conv),
    **family("SubMConv", _Conv, _KIND={"subm": True}),
    **family("SparseConvTranspose", _Conv, _KIND={"transposed": True}),
    **family("SparseInverseConv", _InverseConv),
}
POOLS = family("SparseMaxPool", _MaxPool)
globals().update(CONVOLUTIONS | POOLS)  # Where pickle looks for them.
