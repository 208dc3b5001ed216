"""TorchSparse 1.4 and 2.0: coordinates are x, y, z, batch, in the units of the finest level."""

from typing import Any

from torch import Tensor

from gridkit.compat import _settings, _trees
from gridkit.compat._names import refuse
from gridkit.compat._torchsparse import convolution, levels
from gridkit.compat._torchsparse.helpers import (
    ONES,
    Size,
    centred,
    check_integers,
    offsets,
    times,
    triple,
)
from gridkit.compat._torchsparse.levels import Level, Pairs
from gridkit.compat._torchsparse.points import hashed, trilinear_weights
from gridkit.compat._torchsparse.tensor import Sparse
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Sites, Window


class SparseTensor(Sparse, is_a_pytree=True):
    _BATCH_IS_LAST = True

    def __init__(self, feats: Any, coords: Any, stride: Size = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Any, Tensor] = {}  # The coordinates for each stride.
        self.kmaps: dict[Any, Any] = {}

    @staticmethod
    def _fresh(feats: Tensor, coords: Tensor, stride: Size) -> "SparseTensor":
        return SparseTensor(feats, coords, stride)

    def _with(self, feats: Tensor) -> "SparseTensor":
        return self._on(feats, self.coords, self.stride)

    def _on(self, feats: Tensor, coords: Tensor, stride: Integers) -> "SparseTensor":
        out = SparseTensor(feats, coords, stride)
        out.cmaps, out.kmaps = self.cmaps, self.kmaps
        return out


_trees.register(
    SparseTensor,
    "torchsparse-1.SparseTensor",
    ("feats", "coords"),
    lambda x: (x.coords, x.stride),
    SparseTensor,
)


def _cells_towards_zero(sites: Sites, size: Integers, stride: Integers, step: Integers) -> Tensor:
    """The outputs of 2.0."""
    if not levels.are_cells(size, stride):
        refuse(
            "TorchSparse 2.0",
            f"a kernel_size of {size} with a stride of {stride}",
            "2.0 wraps the outputs beyond a batch's upper edge around to other sites. To leave "
            'them where they are, and train anew, use torchsparse_version="1.4".',
        )
    cells = sites.coords.div(engine.integers([1, *step], sites.coords), rounding_mode="trunc")
    return engine.distinct(cells.int())[0]


def _downsampled(sites: Sites, size: Integers, stride: Integers, spacing: Integers) -> Level:
    """`spacing` is the input's tensor stride."""
    step = times(stride, spacing)
    if _settings.torchsparse_version == "2.0":
        coords = levels.scaled(_cells_towards_zero(sites, size, stride, step), step)
    elif levels.are_cells(size, stride):
        coords = levels.scaled(levels.cells_of(sites, step), step)
    else:
        # An output is at `input + offset`, though it then reads `output + offset`.
        opposite = [tuple(-n for n in offset) for offset in offsets(size, centred(size), spacing)]
        coords = levels.scaled(levels.windows_over(sites, opposite, step), step)
        coords = coords[(coords >= levels.least(sites.coords)).all(1)]
    return Level.made(engine.sorted_sites(coords), batch_is_last=True)


def spdownsample(
    coords: Tensor, stride: Size = 2, kernel_size: Size = 2, tensor_stride: Size = 1
) -> Tensor:
    where = "spdownsample"
    check_integers(where, "coords", coords, "N", 4)
    return _downsampled(
        Level.given(where, coords, batch_is_last=True).sites,
        triple(where, "kernel_size", kernel_size),
        triple(where, "stride", stride),
        triple(where, "tensor_stride", tensor_stride),
    ).coords


def _pairs(where: str, x: SparseTensor, size: Integers, stride: Integers, gaps: Integers) -> Pairs:
    fine, spacing = levels.level_of(where, x, x.kmaps), levels.stride_of(x)
    key = (spacing, size, stride, gaps)
    pairs: Pairs | None = x.kmaps.get(key)
    if pairs is None or pairs.fine is not fine:
        # TorchSparse leaves the dilation out of the window, and its checkpoints have learnt that.
        window = Window.of(where, offsets(size, centred(size)), ONES, spacing)
        coarse = fine if stride == ONES else _downsampled(fine.sites, size, stride, spacing)
        pairs = x.kmaps[key] = Pairs(fine, coarse, window)
    levels.remember(x.kmaps, times(spacing, stride), pairs.coarse)
    return pairs


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    transposed: bool = False,
) -> SparseTensor:
    where = "conv3d"
    size, step = triple(where, "kernel_size", kernel_size), triple(where, "stride", stride)
    gaps = triple(where, "dilation", dilation)
    is_pointwise = size == step == ONES
    convolution.check_input(where, input, is_pointwise)
    if is_pointwise:
        out = input._with(convolution.pointwise(where, input.feats, weight, bias))
    else:
        feats, weight, bias = convolution.operands(where, input.feats, weight, bias, size)
        spacing = levels.stride_of(input)
        if transposed:
            spacing = tuple(a // b for a, b in zip(spacing, step, strict=True))
            key = spacing, size, step, gaps
            pairs, feats = levels.earlier_pairs(where, input, feats, input.kmaps, key)
            target = pairs.fine
            levels.remember(input.kmaps, spacing, target)
        else:
            pairs = _pairs(where, input, size, step, gaps)
            target, spacing = pairs.coarse, times(spacing, step)
        coords = input.coords if step == ONES else target.output_coords()
        out = input._on(pairs.convolve(feats, weight, bias, transposed), coords, spacing)
    out.cmaps.setdefault(out.stride, out.coords)
    return out


class Conv3d(convolution.Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, transposed)
        self._add_parameters(is_matrix=self.kernel_volume == 1, bias=bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        return conv3d(
            input,
            self.kernel,
            self.kernel_size,
            self.bias,
            self.stride,
            self.dilation,
            self.transposed,
        )


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Folded to 60 bits, unlike 2.1's."""
    hashes = hashed(coords, offsets, batch_is_last=True)
    return (hashes & (2**60 - 1)) ^ ((hashes >> 60) & 0xF)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """Takes and returns `[8, N]`."""
    check_integers("calc_ti_weights", "idx_query", idx_query, 8, "N")
    return trilinear_weights(coords, idx_query.T, scale).T.contiguous()
