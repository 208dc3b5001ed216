"""Two networks of the size that people run, on gridkit's layers or on a library like spconv."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from gridkit import sparse

INPUT_CHANNELS = 6


class Native:
    """Makes the parts of a network. Every library's get the same weights."""

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)

    def _weight(self, offsets: int, before: int, after: int) -> Tensor:
        values = torch.randn(offsets, before, after, generator=self._random)
        return values.div((min(offsets, 8) * before) ** 0.5)

    def tensor(self, features: Tensor, coords: Tensor, shape: list[int], clouds: int) -> Any:
        return sparse.SparseTensor(features, coords, shape=shape, batch_size=clouds)

    def with_features(self, x: Any, features: Tensor) -> Any:
        return x.with_features(features)

    def _layers(self, kind: str, weight: Tensor, size: int, level: int) -> list[nn.Module]:
        options: dict[str, Any] = {} if kind == "same" else {"stride": 2}
        options |= {"expand": True, "padding": 1} if kind == "spread" else {}
        make = sparse.ConvTranspose3d if kind == "up" else sparse.Conv3d
        layer = make(weight.shape[1], weight.shape[2], size, **options)
        layer.weight.data.copy_(weight)
        return [layer, sparse.BatchNorm(weight.shape[2])]

    def _sequence(self, layers: list[nn.Module]) -> nn.Module:
        return sparse.Sequential(*layers)

    def block(
        self, kind: str, widths: tuple[int, int], size: int, level: int, relu: bool = True
    ) -> nn.Module:
        """A convolution, "same", "down", "spread" or "up", with its normalisation."""
        layers = self._layers(kind, self._weight(size**3, *widths), size, level)
        return self._sequence([*layers, nn.ReLU(inplace=True)] if relu else layers)

    def linear(self, before: int, after: int) -> nn.Module:
        layer = nn.Linear(before, after, bias=False)
        layer.weight.data.copy_(self._weight(1, before, after)[0].T)
        return layer


class LikeSpconv(Native):
    def __init__(self, spconv: Any) -> None:
        super().__init__()
        self._spconv = spconv

    def tensor(self, features: Tensor, coords: Tensor, shape: list[int], clouds: int) -> Any:
        return self._spconv.SparseConvTensor(features, coords, shape, clouds)

    def with_features(self, x: Any, features: Tensor) -> Any:
        return x.replace_feature(features)

    def _layers(self, kind: str, weight: Tensor, size: int, level: int) -> list[nn.Module]:
        sizes, library = (*weight.shape[1:], size), self._spconv
        if kind == "same":
            layer = library.SubMConv3d(*sizes, bias=False, indice_key=f"same {size} {level}")
        elif kind == "up":
            layer = library.SparseInverseConv3d(*sizes, bias=False, indice_key=f"down {level}")
        else:
            padding = int(kind == "spread")
            layer = library.SparseConv3d(*sizes, 2, padding, bias=False, indice_key=f"down {level}")
        layer.weight.data.copy_(weight.permute(2, 0, 1).reshape(layer.weight.shape))
        return [layer, nn.BatchNorm1d(weight.shape[2])]

    def _sequence(self, layers: list[nn.Module]) -> nn.Module:
        sequence: nn.Module = self._spconv.SparseSequential(*layers)
        return sequence


class _Residual(nn.Module):
    """Written out as most programs have it, with torch's own sum and ReLU."""

    def __init__(self, library: Native, before: int, after: int, level: int) -> None:
        super().__init__()
        self.library = library
        self.first = library.block("same", (before, after), 3, level)
        self.second = library.block("same", (after, after), 3, level, relu=False)
        self.shortcut: nn.Module = nn.Identity()
        if before != after:
            self.shortcut = nn.Sequential(library.linear(before, after), nn.BatchNorm1d(after))

    def forward(self, x: Any) -> Any:
        y = self.second(self.first(x))
        return self.library.with_features(y, (y.features + self.shortcut(x.features)).relu_())


class Segmenter(nn.Module):
    """A residual U-Net of 55 convolutions and 37 million weights, with 20 scores for each voxel."""

    _DOWN = (32, 2), (64, 3), (128, 4), (256, 6)  # Each level's width and blocks.
    _UP = 256, 128, 96, 96

    def __init__(self, library: Native) -> None:
        super().__init__()
        self.library, self.stem = library, library.block("same", (INPUT_CHANNELS, 32), 5, 0)
        self.encoders, self.ups, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        widths = [32]
        for level, (width, count) in enumerate(self._DOWN):
            down = library.block("down", (widths[-1], width), 2, level)
            blocks = [_Residual(library, width, width, level + 1) for _ in range(count)]
            self.encoders.append(nn.Sequential(down, *blocks))
            widths.append(width)
        below = widths.pop()
        for width, level in zip(self._UP, reversed(range(len(widths))), strict=True):
            self.ups.append(library.block("up", (below, width), 2, level))
            inputs = width + widths[level], width
            self.decoders.append(
                nn.Sequential(*(_Residual(library, n, width, level) for n in inputs))
            )
            below = width
        self.head = library.linear(below, 20)

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for encoder in self.encoders:
            skips.append(x.features)
            x = encoder(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = up(x)
            x = decoder(self.library.with_features(x, torch.cat([x.features, skips.pop()], 1)))
        return self.head(x.features)


class Detector(nn.Module):
    """A voxel detector's backbone: 11 convolutions of 16 to 64 channels, of which three spread."""

    def __init__(self, library: Native) -> None:
        super().__init__()
        self.library = library
        blocks = [library.block("same", (before, 16), 3, 0) for before in (INPUT_CHANNELS, 16)]
        for level, (before, width) in enumerate(itertools.pairwise((16, 32, 64, 64))):
            blocks.append(library.block("spread", (before, width), 3, level))
            blocks += [library.block("same", (width, width), 3, level + 1) for _ in range(2)]
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: Any) -> Any:
        return self.blocks(x).features


def shape_around(coords: Tensor) -> list[int]:
    """For coordinates that are not negative. Four levels of stride 2 divide it."""
    sides: list[int] = ((coords[:, 1:].amax(0) // 16 + 1) * 16).tolist()
    return sides
