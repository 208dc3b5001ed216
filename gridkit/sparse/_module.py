"""Modules that take a sparse tensor, and a Sequential that mixes them with ordinary ones."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from gridkit.sparse._batch_norm import apply_to_rows, is_plain
from gridkit.sparse._hooks import RunsBackwardHooks
from gridkit.sparse._tensor import SparseTensor, check_sparse

Entry = TypeVar("Entry")

# torch's layers that look at more than a row, and take features [N, C] for another layout.
_DROP_CHANNELS: dict[type, int] = {nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}  # Their axes.
_STAND_INS: dict[type, str] = {
    nn.GroupNorm: "sparse.GroupNorm",
    nn.InstanceNorm1d: "sparse.InstanceNorm",
    nn.LazyInstanceNorm1d: "sparse.InstanceNorm",
    nn.FeatureAlphaDropout: "nn.AlphaDropout",
    nn.Conv1d: "nn.Linear",
    nn.MaxPool1d: "sparse.MaxPool",
    nn.AvgPool1d: "sparse.AvgPool",
    nn.LPPool1d: "sparse.AvgPool",
    nn.TransformerEncoder: "it on each cloud of x.unbatch()",
    nn.TransformerEncoderLayer: "it on each cloud of x.unbatch()",
    nn.AdaptiveMaxPool1d: "sparse.GlobalMaxPool",
    nn.AdaptiveAvgPool1d: "sparse.GlobalAvgPool",
}


class Module(RunsBackwardHooks):
    """A module that takes a SparseTensor. One that contains such a module need not say so."""

    def _with_relu(self, x: SparseTensor) -> SparseTensor | None:
        """The ReLU of this layer's result, if it can give both in one pass over the features."""
        return None


def _takes_sparse(module: nn.Module) -> bool:
    return isinstance(module, Module) or any(_takes_sparse(child) for child in module.children())


def _fused(module: nn.Module, following: nn.Module, x: Any) -> SparseTensor | None:
    if torch.compiler.is_compiling() or not isinstance(module, Module):
        return None
    fits = isinstance(x, SparseTensor) and is_plain(following, nn.ReLU)
    return module._with_relu(x) if fits else None


def _listed(layer: nn.Module, table: Mapping[type, Entry]) -> Entry | None:
    """The entry of its class, or of a base."""
    for kind in type(layer).__mro__:
        if kind in table:
            return table[kind]
    return None


def _refuse_another_layout(layer: nn.Module, is_nested: bool = False) -> None:
    kind = type(layer)
    if kind is nn.Sequential:
        for child in layer.children():
            _refuse_another_layout(child, is_nested=True)
    cure = _listed(layer, _STAND_INS)
    if is_nested and isinstance(layer, tuple(_DROP_CHANNELS)):
        cure = "it directly in a sparse.Sequential"
    if cure:
        raise TypeError(
            f"Sequential: expected a layer for features [N, C], found {kind.__name__}, "
            f"which would not see the clouds in them.\nUse {cure}. To apply it to [N, C] as it "
            "is, as a checkpoint trained so needs, pass Sequential(..., plain_features=True)."
        )


def _drop_channels(layer: nn.Module, x: SparseTensor, axes: int) -> SparseTensor:
    """Each cloud loses its own channels, as each sample of a dense batch does."""
    check_sparse(type(layer).__name__, x)
    if not layer.training:
        return x
    size = x.batch_size, x.features.shape[1], *[1] * axes
    scales = layer(x.features.new_ones(size)).flatten(1)
    return x.with_features(x.features * scales.index_select(0, x._sites.coords[:, 0]))


class Sequential(Module, nn.Sequential):
    """As torch's. A layer with no sparse module in it is applied to the features `[N, C]`.

    torch's Dropout1d drops channels of each cloud. Its other layers that would take the sites for
    channels or for samples, such as GroupNorm, are refused. With `plain_features`, all of these get
    the features as they are.
    """

    plain_features = True  # For a pickled model that lacks it, and was trained so.

    def __init__(self, *layers: Any, plain_features: bool = False) -> None:
        super().__init__(*layers)
        self.plain_features = plain_features

    def __getitem__(self, index: Any) -> Any:
        found: Any = super().__getitem__(index)
        if isinstance(index, slice):
            found.plain_features = self.plain_features
        return found

    def _apply_ordinary(self, layer: nn.Module, x: SparseTensor) -> SparseTensor:
        if not self.plain_features:
            if axes := _listed(layer, _DROP_CHANNELS):
                return _drop_channels(layer, x, axes)
            _refuse_another_layout(layer)
        return x.with_features(apply_to_rows(layer, x.features))

    def forward(self, input: Any) -> Any:
        waiting = list(self)
        while waiting:
            module = waiting.pop(0)
            fused = _fused(module, waiting[0], input) if waiting else None
            if fused is not None:
                input = fused
                del waiting[0]
            elif isinstance(input, SparseTensor) and not _takes_sparse(module):
                input = self._apply_ordinary(module, input)
            else:
                input = module(input)
        return input
