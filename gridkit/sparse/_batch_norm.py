"""Batch normalisation of a number of rows that is not known while a graph is traced.

torch's own asks whether there are 0 rows or 1, which stops torch.compile and torch.export.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gridkit.native import arguments, memory
from gridkit.sparse import _checks


def update_statistics(layer: _BatchNorm, mean: Tensor, variance: Tensor, rows: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    batches = layer.num_batches_tracked.add_(1).to(mean.dtype)
    share = (1 / batches if layer.momentum is None else layer.momentum) * rows.clamp(max=1)
    unbiased = variance * rows / (rows - 1).clamp(min=1)
    for running, seen in ((layer.running_mean, mean), (layer.running_var, unbiased)):
        running.copy_(running + share * (seen.detach() - running))


def spelled_out(layer: _BatchNorm, features: Tensor) -> Tensor:
    arguments.shaped(type(layer).__name__, "features", features, "N", layer.num_features)
    values = features.to(memory.wide(features.dtype))
    mean, variance = layer.running_mean, layer.running_var
    if layer.training or mean is None or variance is None:
        rows = torch.ops.gridkit.sparse_rows_for_statistics(values.detach())
        mean = values.sum(0) / rows.clamp(min=1)
        variance = (values - mean).square().sum(0) / rows.clamp(min=1)
        if layer.training and layer.track_running_stats:
            update_statistics(layer, mean, variance, rows)
    out = (values - mean) * (variance.to(values.dtype) + layer.eps).rsqrt()
    out = out if layer.weight is None else out * layer.weight
    return (out if layer.bias is None else out + layer.bias).to(features.dtype)


def apply_to_rows(layer: nn.Module, features: Tensor) -> Tensor:
    """Any ordinary torch layer, on features `[N, C]`."""
    if torch.compiler.is_compiling():
        if type(layer) is nn.BatchNorm1d or (
            type(layer) is nn.SyncBatchNorm and not layer.training
        ):
            return spelled_out(layer, features)
        if type(layer) is nn.Sequential:
            for child in layer:
                features = apply_to_rows(child, features)
            return features
    return _checks.call_layer(layer, features)
