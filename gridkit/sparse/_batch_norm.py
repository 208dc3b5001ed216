"""Two stand-ins for a torch.nn.BatchNorm1d, which use its parameters and update its statistics.

`spelled_out` serves traced graphs, with any number of rows. `with_own_kernels` is faster, and takes
a residual and a ReLU too.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.nn.modules.batchnorm import _BatchNorm

from gridkit.native import arguments, memory
from gridkit.sparse import _any_rows, _checks
from gridkit.sparse._ops import norm

_PLAIN_TENSORS = Tensor, nn.Parameter


def _momentum(layer: _BatchNorm, dtype: torch.dtype) -> Any:
    """For one more batch, which is counted."""
    assert layer.num_batches_tracked is not None
    batches = layer.num_batches_tracked.add_(1).to(dtype)
    return 1 / batches if layer.momentum is None else layer.momentum


def update_statistics(layer: _BatchNorm, mean: Tensor, variance: Tensor, rows: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    running = layer.running_mean, layer.running_var
    _any_rows.update(running, mean, variance, rows, _momentum(layer, mean.dtype))


def spelled_out(layer: _BatchNorm, features: Tensor) -> Tensor:
    arguments.shaped(type(layer).__name__, "features", features, "N", layer.num_features)
    mean, variance, momentum = layer.running_mean, layer.running_var, None
    if layer.training and layer.track_running_stats and layer.num_batches_tracked is not None:
        momentum = _momentum(layer, memory.wide(features.dtype))
    elif layer.training:
        mean = variance = None
    tensors = features, layer.weight, layer.bias, mean, variance
    return _any_rows.normalised(*tensors, layer.training, momentum, layer.eps)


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
        if features.is_cpu and features.dim() == 2 and not torch.compiler.is_compiling():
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
