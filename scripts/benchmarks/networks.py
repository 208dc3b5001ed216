"""One U-Net, on the layers of each contender. All have the same weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import baselines
import torch
from torch import Tensor, nn

from gridkit import sparse

WIDTHS = (32, 64, 128, 256)


@dataclass(frozen=True)
class Layers:
    """What a U-Net needs of a library. A convolution gets its weight `[K, Cin, Cout]` and level."""

    tensor: Callable[[Tensor, Tensor], Any]
    features: Callable[[Any], Tensor]
    with_features: Callable[[Any, Tensor], Any]
    same: Callable[[Tensor, int], nn.Module]
    down: Callable[[Tensor, int], nn.Module]
    up: Callable[[Tensor, int], nn.Module]
    # The library's own batch normalisation and ReLU, for a width. Without it, torch's serve.
    tail: Callable[[int], nn.Module] | None = None


def _holding(layer: nn.Module, weight: Tensor) -> nn.Module:
    (parameter,) = layer.parameters()
    parameter.data.copy_(weight.reshape(parameter.shape))
    return layer


def native() -> Layers:
    return Layers(
        sparse.SparseTensor,
        lambda x: x.features,
        sparse.SparseTensor.with_features,
        lambda w, _: _holding(sparse.Conv3d(w.shape[1], w.shape[2], 3), w),
        lambda w, _: _holding(sparse.Conv3d(w.shape[1], w.shape[2], 2, 2), w),
        lambda w, _: _holding(sparse.ConvTranspose3d(w.shape[1], w.shape[2], 2, 2), w),
    )


def native_with_own_norm() -> Layers:
    def tail(width: int) -> nn.Module:
        return sparse.Sequential(sparse.BatchNorm(width), nn.ReLU(inplace=True))

    return replace(native(), tail=tail)


def plain(style: baselines.Style) -> Layers:
    return Layers(
        lambda features, coords: (features, baselines.Level(coords, style)),
        lambda x: x[0],
        lambda x, features: (features, x[1]),
        lambda w, _: baselines.Layer("same", w),
        lambda w, _: baselines.Layer("down", w),
        lambda w, _: baselines.Layer("up", w),
    )


def like_spconv(spconv: Any, coords: Tensor) -> Layers:
    """The coordinates must not be negative."""
    shape = ((coords[:, 1:].amax(0) // 8 + 1) * 8).tolist()

    def layer(kind: Any, key: str, *window: int) -> Callable[[Tensor, int], nn.Module]:
        return lambda w, level: _holding(
            kind(*w.shape[1:], *window, bias=False, indice_key=f"{key}{level}"), w.permute(2, 0, 1)
        )

    return Layers(
        lambda features, coords: spconv.SparseConvTensor(features, coords, shape, 1),
        lambda x: x.features,
        lambda x, features: x.replace_feature(features),
        layer(spconv.SubMConv3d, "same", 3),
        layer(spconv.SparseConv3d, "down", 2, 2),
        layer(spconv.SparseInverseConv3d, "down", 2),
    )


def like_minkowski(me: Any) -> Layers:
    def layer(kind: Any, size: int, stride: int) -> Callable[[Tensor, int], nn.Module]:
        return lambda w, _: _holding(
            kind(*w.shape[1:], size, stride, dimension=3),
            w.unflatten(0, [size] * 3).transpose(0, 2),
        )

    return Layers(
        me.SparseTensor,
        lambda x: x.F,
        lambda x, features: me.SparseTensor(features, None, 1, x.coords_key, x.coords_man),
        layer(me.MinkowskiConvolution, 3, 1),
        layer(me.MinkowskiConvolution, 2, 2),
        layer(me.MinkowskiConvolutionTranspose, 2, 2),
    )


def _torch_tail(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(inplace=True))


class _Stage(nn.Module):
    """Convolutions, each followed by batch normalisation and ReLU."""

    def __init__(self, layers: Layers, *steps: tuple[str, int, int, int]) -> None:
        super().__init__()
        self.layers, self.convs, self.tails = layers, nn.ModuleList(), nn.ModuleList()
        for kind, level, before, after in steps:
            # Seeded by the layer, as each library draws other numbers when it makes one.
            torch.manual_seed(hash((len(self.convs), level, before, after)) % 2**32)
            weight = torch.randn(27 if kind == "same" else 8, before, after) / (8 * before) ** 0.5
            self.convs.append(getattr(layers, kind)(weight, level))
            self.tails.append((layers.tail or _torch_tail)(after))

    def forward(self, x: Any) -> Any:
        for conv, tail in zip(self.convs, self.tails, strict=True):
            x = conv(x)
            if self.layers.tail is None:
                x = self.layers.with_features(x, tail(self.layers.features(x)))
            else:
                x = tail(x)
        return x


class UNet(nn.Module):
    """Four levels, with two 3x3x3 convolutions on each side of each."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.layers, self.encoders = layers, nn.ModuleList()
        self.ups, self.decoders = nn.ModuleList(), nn.ModuleList()
        for level, width in enumerate(WIDTHS):
            same = "same", level, width, width
            first = (
                ("down", level - 1, WIDTHS[level - 1], width) if level else ("same", 0, 3, width)
            )
            self.encoders.append(_Stage(layers, first, same, same))
            if level + 1 < len(WIDTHS):
                self.ups.append(_Stage(layers, ("up", level, WIDTHS[level + 1], width)))
                self.decoders.append(_Stage(layers, ("same", level, 2 * width, width), same))
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTHS[0], 20)

    def forward(self, features: Tensor, coords: Tensor) -> Any:
        x, skips, of = self.layers.tensor(features, coords), [], self.layers.features
        for encoder in self.encoders:
            skips.append(x := encoder(x))
        skips.pop()
        for level in reversed(range(len(skips))):
            x = self.ups[level](x)
            x = self.layers.with_features(x, torch.cat([of(x), of(skips.pop())], 1))
            x = self.decoders[level](x)
        return self.head(of(x))
