"""Two stand-ins for a torch.nn.BatchNorm1d, which use its parameters and update its statistics.

`spelled_out` serves traced graphs, as torch's own asks whether there are 0 rows or 1, which stops
torch.compile and torch.export. `with_own_kernels` is faster on the CPU.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.nn.modules.batchnorm import _BatchNorm

from gridkit.native import arguments, memory
from gridkit.sparse import _checks
from gridkit.sparse._ops import norm
from gridkit.sparse._ops.segments import repeat_row


def update_statistics(layer: _BatchNorm, mean: Tensor, variance: Tensor, rows: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    batches = layer.num_batches_tracked.add_(1).to(mean.dtype)
    share = (1 / batches if layer.momentum is None else layer.momentum) * rows.clamp(max=1)
    unbiased = variance * rows / (rows - 1).clamp(min=1)
    for running, seen in ((layer.running_mean, mean), (layer.running_var, unbiased)):
        running.copy_(running + share * (seen.detach() - running))


def _mean(values: Tensor, rows: Tensor) -> Tensor:
    """On the CPU, Inductor would add thousands of rows into one float32 sum."""
    total = values.sum(0, dtype=torch.float64 if values.is_cpu else None)
    return (total / rows.clamp(min=1)).to(values.dtype)


def _repeated(row: Tensor, like: Tensor) -> Tensor:
    """The same goes for the gradient of a broadcast."""
    return repeat_row(row, like) if like.is_cpu else row


def spelled_out(layer: _BatchNorm, features: Tensor) -> Tensor:
    arguments.shaped(type(layer).__name__, "features", features, "N", layer.num_features)
    values = features.to(memory.wide(features.dtype))
    mean, variance = layer.running_mean, layer.running_var
    if layer.training or mean is None or variance is None:
        rows = torch.ops.gridkit.sparse_rows_for_statistics(values.detach())
        mean = _mean(values, rows)
        variance = _mean((values - _repeated(mean, values)).square(), rows)
        if layer.training and layer.track_running_stats:
            update_statistics(layer, mean, variance, rows)
    scale = (variance.to(values.dtype) + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    out = (values - _repeated(mean, values)) * _repeated(scale, values)
    return (out if layer.bias is None else out + _repeated(layer.bias, out)).to(features.dtype)


def is_plain(layer: nn.Module, kind: type) -> bool:
    """Whether calling the layer would run the `forward` of `kind` and nothing else."""
    if type(layer) is not kind or "forward" in vars(layer):
        return False
    hooks = (
        layer._forward_pre_hooks,
        layer._forward_hooks,
        layer._backward_pre_hooks,
        layer._backward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks,
        every_module._global_backward_hooks,
    )
    return not any(hooks)


def suits_own_kernels(layer: Any, features: Tensor) -> bool:
    """Whether `with_own_kernels` can take the place of a call of this layer."""
    return features.is_cpu and is_plain(layer, nn.BatchNorm1d) and kernels_accept(layer, features)


def kernels_accept(layer: Any, features: Tensor) -> bool:
    """All else is left to torch, with its errors and its other kinds of derivative."""
    if not (features.is_cpu and type(features) is Tensor):
        return False
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    if forward_ad._current_level >= 0 or features.shape[0] < 2 or features.shape[1] == 0:
        return False
    statistics = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if sum(tensor is None for tensor in statistics) not in (0, 3) or not layer.eps > 0:
        return False
    dtypes = features.dtype, memory.wide(features.dtype)
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in dtypes
        and tensor.shape == features.shape[1:]
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
        if tensor is not None
    )


def _track(layer: Any, mean: Tensor, variance: Tensor, rows: int) -> None:
    """As `update_statistics`, in fewer steps, since the counts can be read here."""
    layer.num_batches_tracked.add_(1)
    share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    unbiased = variance * (rows / (rows - 1))
    for running, seen in ((layer.running_mean, mean), (layer.running_var, unbiased)):
        # Through .data, as torch's own may have saved them for a backward pass that is still due.
        running.data.copy_(running.to(seen.dtype) * (1 - share) + seen * share)


def with_own_kernels(layer: Any, features: Tensor, relu: bool) -> Tensor:
    wide = memory.wide(features.dtype)
    features = features.contiguous()
    from_batch = layer.training or layer.running_mean is None
    if from_batch:
        mean, variance = norm.batch_statistics(features.detach())
        if layer.training and layer.track_running_stats and layer.running_mean is not None:
            _track(layer, mean, variance, features.shape[0])
    else:
        # Copies, as a later call may update them before this one's backward pass.
        mean = layer.running_mean.to(wide, copy=True)
        variance = layer.running_var.to(wide, copy=True)
    weight = torch.ones_like(mean) if layer.weight is None else layer.weight.to(wide)
    bias = torch.zeros_like(mean) if layer.bias is None else layer.bias.to(wide)
    out: Tensor = norm.batch_norm(
        features, mean, variance, weight, bias, layer.eps, from_batch, relu
    )
    return out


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
    elif suits_own_kernels(layer, features):
        return with_own_kernels(layer, features, relu=False)
    elif features.is_cpu and isinstance(layer, nn.BatchNorm1d):
        # torch sums contiguous rows in float32, and those of any other layout in float64.
        return _checks.call_layer(layer, features.T.contiguous().T).contiguous()
    return _checks.call_layer(layer, features)
