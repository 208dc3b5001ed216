"""The layers that need no neighbours. Those that torch also has derive from its classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gridkit.compat._torchsparse.tensor import Sparse, batch_first, check_rows, check_sparse, fapply
from gridkit.native import arguments
from gridkit.sparse import engine


def relu(input: Sparse, inplace: bool = True) -> Sparse:
    return fapply(input, nn.functional.relu, inplace)


def leaky_relu(input: Sparse, negative_slope: float = 0.1, inplace: bool = True) -> Sparse:
    return fapply(input, nn.functional.leaky_relu, negative_slope, inplace)


def silu(input: Sparse, inplace: bool = True) -> Sparse:
    return fapply(input, nn.functional.silu, inplace)


class _OnFeatures(nn.Module):
    """Comes before a torch layer among the bases, and gives it the features."""

    def forward(self, input: Sparse) -> Sparse:
        name = type(self).__name__
        check_sparse(name, input)
        arguments.tensor(name, "feats", input.feats)
        try:
            return input._with(super().forward(input.feats))
        except RuntimeError:
            engine.check_layer_device(name, input.feats, self)
            raise


class ReLU(_OnFeatures, nn.ReLU):  # type: ignore[misc]
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):  # type: ignore[misc]
    pass


class SiLU(_OnFeatures, nn.SiLU):  # type: ignore[misc]
    pass


class BatchNorm(_OnFeatures, nn.BatchNorm1d):
    def forward(self, input: Sparse) -> Sparse:  # type: ignore[override]
        check_sparse("BatchNorm", input)
        out = engine.with_own_kernels(self, input.feats) if engine.may_replace_calls() else None
        return super().forward(input) if out is None else input._with(out)


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    """As in TorchSparse, torch reads `[N, C]` as N channels, and so normalises each row."""

    def forward(self, input: Sparse) -> Sparse:  # type: ignore[override]
        # torch compares N with num_features, which a trace cannot do.
        if torch.compiler.is_compiling() and not (self.affine or self.track_running_stats):
            return fapply(input, nn.functional.layer_norm, input.feats.shape[1:], eps=self.eps)
        return super().forward(input)


def _clouds(where: str, x: Sparse) -> tuple[Tensor, int]:
    """Each row's batch index, and the number of clouds."""
    check_rows(where, x)
    coords = batch_first(where, x.coords, x._BATCH_IS_LAST)
    return coords[:, 0].long(), engine.count_clouds(coords)


class GroupNorm(nn.GroupNorm):
    """Takes its statistics over each cloud."""

    def forward(self, input: Sparse) -> Sparse:  # type: ignore[override]
        items, count = _clouds("GroupNorm", input)
        feats = input.feats
        arguments.shaped("GroupNorm", "feats", feats, "N", self.num_channels)
        engine.check_layer_device("GroupNorm", feats, self)
        group = self.num_channels // self.num_groups
        return input._with(
            engine.standardize(feats, items, count, self.eps, group, self.weight, self.bias)
        )


def global_avg_pool(inputs: Sparse) -> Tensor:
    items, count = _clouds("global_avg_pool", inputs)
    return engine.reduce_rows(inputs.feats, items, count, "mean")


def global_max_pool(inputs: Sparse) -> Tensor:
    items, count = _clouds("global_max_pool", inputs)
    return engine.reduce_rows(inputs.feats, items, count, "max")


class GlobalAvgPool(nn.Module):
    def forward(self, input: Sparse) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: Sparse) -> Tensor:
        return global_max_pool(input)


Bounds = Sequence[int] | None


def spcrop(input: Sparse, coords_min: Bounds = None, coords_max: Bounds = None) -> Sparse:
    """Keeps `min <= c < max` in the first three columns, which in 2.1 are batch, x and y."""
    check_rows("spcrop", input)
    columns, limit = input.coords[:, :3], engine.COORDINATE_LIMIT
    kept = torch.ones_like(columns, dtype=torch.bool)
    for name, bounds, is_within in (
        ("coords_min", coords_min, torch.ge),
        ("coords_max", coords_max, torch.lt),
    ):
        if bounds is not None:
            checked = arguments.integers("spcrop", name, bounds, 3, -limit, limit)
            kept &= is_within(columns, engine.integers(checked, columns))
    rows = kept.all(1)
    return input._fresh(input.feats[rows], input.coords[rows], input.stride)


class SparseCrop(nn.Module):
    def __init__(self, coords_min: Bounds = None, coords_max: Bounds = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: Sparse) -> Sparse:
        return spcrop(input, self.coords_min, self.coords_max)
