"""Two stand-ins for a torch.nn.BatchNorm1d, which use its parameters and update its statistics.

`spelled_out` serves traced graphs, as torch's own asks whether there are 0 rows or 1, which stops
torch.compile and torch.export. `with_own_kernels` is faster, and takes a residual and a ReLU too.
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

_PLAIN_TENSORS = Tensor, nn.Parameter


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


def is_unhooked(*layers: nn.Module) -> bool:
    """Whether calling each layer would run the `forward` of its class, and nothing else."""
    for own in map(vars, layers):
        if own["_forward_pre_hooks"] or own["_forward_hooks"] or "forward" in own:
            return False
        if own["_backward_pre_hooks"] or own["_backward_hooks"] or own.get("_compiled_call_impl"):
            return False
    return True


def may_replace_calls() -> bool:
    """Whether nothing traces, transforms or watches every module."""
    return not (
        torch.compiler.is_compiling()
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def tensors_for_kernels(layer: Any, like: Tensor, channels: int) -> tuple[Any, ...] | None:
    """The layer's running mean and variance, its weight and its bias, if they suit such features.

    All else is left to torch, with its errors.
    """
    if type(like) is not Tensor or like.is_meta or not layer.eps > 0:
        return None
    try:  # Past nn.Module's slow look-up.
        buffers, parameters = layer._buffers, layer._parameters
        mean, variance = buffers["running_mean"], buffers["running_var"]
        tensors = mean, variance, parameters["weight"], parameters["bias"]
    except KeyError:  # As in a replica of DataParallel's.
        return None
    device, dtype, shape = like.device, like.dtype, (channels,)
    if dtype not in arguments.FLOATS or (mean is None) != (variance is None) or channels == 0:
        return None
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TENSORS or tensor.shape != shape or tensor.device != device:
            return None
        if tensor.dtype != dtype and (tensor.dtype != torch.float32 or dtype.itemsize != 2):
            return None
    return tensors


def with_own_kernels(
    layer: Any, features: Tensor, relu: bool = False, residual: Tensor | None = None
) -> Tensor | None:
    """None if they cannot take the place of the layer."""
    if type(features) is not Tensor or len(shape := features.shape) != 2:
        return None
    if (tensors := tensors_for_kernels(layer, features, shape[1])) is None:
        return None
    mean, variance, weight, bias = tensors
    from_batch, batches, momentum = layer.training or mean is None, None, 0.0
    if from_batch and shape[0] < 2:
        return None
    if from_batch and not (layer.track_running_stats and mean is not None):
        mean = variance = None
    elif from_batch:
        batches = layer._buffers.get("num_batches_tracked")
        if batches is None or batches.dtype != torch.int64 or batches.device != mean.device:
            return None
        # A kernel would update a copy of a tensor that is not contiguous.
        if not (mean.is_contiguous() and variance.is_contiguous()) or (layer.momentum or 0) < 0:
            return None
        momentum = -1.0 if layer.momentum is None else float(layer.momentum)
    tail = weight, bias, residual, layer.eps, relu, from_batch
    out: Tensor = norm.batch_norm(features.contiguous(), *tail, mean, variance, batches, momentum)[
        0
    ]
    return out


def call_layer(layer: nn.Module, features: Tensor) -> Tensor:
    """Any ordinary torch layer, with gridkit's kernels if it is a plain batch normalisation."""
    if isinstance(layer, nn.BatchNorm1d):
        is_plain = may_replace_calls() and type(layer) is nn.BatchNorm1d and is_unhooked(layer)
        if is_plain and (out := with_own_kernels(layer, features)) is not None:
            return out
        if features.is_cpu and features.dim() == 2:
            # torch sums contiguous rows in float32, and those of any other layout in float64.
            return _checks.call_layer(layer, features.T.contiguous().T).contiguous()
    return _checks.call_layer(layer, features)


def apply_to_rows(layer: nn.Module, features: Tensor) -> Tensor:
    """The same on features `[N, C]`, in a way that can also be traced."""
    if torch.compiler.is_compiling():
        if type(layer) is nn.BatchNorm1d or (
            type(layer) is nn.SyncBatchNorm and not layer.training
        ):
            return spelled_out(layer, features)
        if type(layer) is nn.Sequential:
            for child in layer:
                features = apply_to_rows(child, features)
            return features
    return call_layer(layer, features)
