"""The networks that come with TorchSparse 2.0 and 2.1, with their checkpoints' names."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from gridkit.compat import _settings
from gridkit.compat._torchsparse import version1, version2
from gridkit.compat._torchsparse.helpers import Size, make_ntuple
from gridkit.compat._torchsparse.rows import BatchNorm, ReLU
from gridkit.compat._torchsparse.tensor import Sparse, cat


def _normalised(in_channels: int, out_channels: int, size: Size, **options: Any) -> list[nn.Module]:
    kind = version2.Conv3d if _settings.torchsparse_version == "2.1" else version1.Conv3d
    return [kind(in_channels, out_channels, size, **options), BatchNorm(out_channels)]


class SparseConvBlock(nn.Sequential):
    _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: int = 1,
    ) -> None:
        options = {"stride": stride, "dilation": dilation, "transposed": self._TRANSPOSED}
        layers = _normalised(in_channels, out_channels, kernel_size, **options)
        super().__init__(*layers, ReLU(inplace=True))


class SparseConvTransposeBlock(SparseConvBlock):
    _TRANSPOSED = True


class SparseResBlock(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *SparseConvBlock(in_channels, out_channels, kernel_size, stride, dilation),
            *_normalised(out_channels, out_channels, kernel_size, dilation=dilation),
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or math.prod(make_ntuple(stride, 3)) > 1:
            self.shortcut = nn.Sequential(*_normalised(in_channels, out_channels, 1, stride=stride))
        self.relu = ReLU(inplace=True)

    def forward(self, x: Sparse) -> Any:
        return self.relu(self.main(x) + self.shortcut(x))


class SparseResNet(nn.ModuleList):
    """`blocks` has for each stage its depth, channels, kernel size and stride."""

    def __init__(
        self,
        blocks: Sequence[tuple[int, int, Size, Size]],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        for depth, channels, size, stride in blocks:
            width = int(channels * width_multiplier)
            stage = nn.Sequential(SparseConvBlock(in_channels, width, size, stride))
            stage.extend([SparseResBlock(width, width, size) for _ in range(depth - 1)])
            self.append(stage)
            in_channels = width

    def forward(self, x: Sparse) -> list[Sparse]:
        """Each stage's output."""
        outputs = [x]
        for stage in self:
            outputs.append(stage(outputs[-1]))
        return outputs[1:]


class SparseResNet21D(SparseResNet):
    def __init__(self, **options: Any) -> None:
        halving = [(3, channels, 3, 2) for channels in (32, 64, 128)]
        super().__init__([(3, 16, 3, 1), *halving, (1, 128, (1, 3, 1), (1, 2, 1))], **options)


def _two_blocks(in_channels: int, width: int) -> list[nn.Module]:
    return [SparseResBlock(in_channels, width, 3), SparseResBlock(width, width, 3)]


class SparseResUNet(nn.Module):
    def __init__(
        self,
        stem_channels: int,
        encoder_channels: Sequence[int],
        decoder_channels: Sequence[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        if len(encoder_channels) != 4 or len(decoder_channels) != 4:
            raise ValueError(
                "SparseResUNet: expected channels for 4 encoders and 4 decoders, found "
                f"{len(encoder_channels)} and {len(decoder_channels)}."
            )
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        self.width_multiplier = width_multiplier
        width = int(stem_channels * width_multiplier)
        self.stem = nn.Sequential(
            *SparseConvBlock(in_channels, width, 3), *SparseConvBlock(width, width, 3)
        )
        self.encoders, self.decoders, skipped = nn.ModuleList(), nn.ModuleList(), []
        for channels in encoder_channels:
            skipped.append(width)
            down, out = SparseConvBlock(width, width, 2, 2), int(channels * width_multiplier)
            self.encoders.append(nn.Sequential(down, *_two_blocks(width, out)))
            width = out
        for channels in decoder_channels:
            out = int(channels * width_multiplier)
            up = SparseConvTransposeBlock(width, out, 2, 2)
            fuse = nn.Sequential(*_two_blocks(out + skipped.pop(), out))
            self.decoders.append(nn.ModuleDict({"upsample": up, "fuse": fuse}))
            width = out

    def forward(self, x: Sparse) -> list[Sparse]:
        """The outputs of the stem, the encoders and the decoders."""
        outputs = [self.stem(x)]
        for encoder in self.encoders:
            outputs.append(encoder(outputs[-1]))
        decoder: Any
        for decoder, skipped in zip(self.decoders, reversed(outputs[:-1]), strict=True):
            outputs.append(decoder["fuse"](cat([decoder["upsample"](outputs[-1]), skipped])))
        return outputs


class SparseResUNet42(SparseResUNet):
    def __init__(self, **options: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **options)
