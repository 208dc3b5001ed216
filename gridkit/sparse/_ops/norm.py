"""Batch normalisation of rows, with an optional ReLU in the same pass."""

from typing import Any

import torch
from torch import Tensor

from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch
from gridkit.reference import sparse as twins

_NAME = "batch normalisation"
_RUN = 256  # The rows that the kernels sum apart.
_ARGUMENTS = (
    "Tensor features, Tensor mean, Tensor variance, Tensor weight, Tensor bias, float eps, "
    "bool from_batch, bool relu"
)


def new_partials(features: Tensor, each: int) -> Tensor:
    shape = [-(-len(features) // _RUN), each, features.shape[1]]
    return memory.empty(_NAME, shape, features, memory.wide(features.dtype))


def _statistics(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance."""
    arguments.floats(_NAME, "features", features, "N", "C")
    partials = new_partials(features, 3)
    mean, variance = (memory.empty(_NAME, features.shape[1:], partials) for _ in range(2))
    launch("batch_statistics", features=features, partials=partials, mean=mean, variance=variance)
    return mean, variance


def _forward(
    features: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    from_batch: bool,
    relu: bool,
) -> Tensor:
    """`from_batch` says that the statistics are those of the features, which the gradient needs."""
    scale = (variance + eps).rsqrt() * weight
    out = memory.empty(_NAME, features.shape, features)
    launch("batch_norm", features=features, mean=mean, scale=scale, bias=bias, relu=relu, out=out)
    return out


def _gradients(
    grad_out: Tensor,
    features: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    from_batch: bool,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the features, the weight and the bias."""
    arguments.floats(_NAME, "features", features, "N", "C")
    inverse_deviation = (variance + eps).rsqrt()
    given: dict[str, Any] = {
        "grad_out": grad_out.contiguous(),
        "features": features.contiguous(),
        "mean": mean,
        "scale": inverse_deviation * weight,
        "bias": bias,
        "relu": relu,
    }
    partials = new_partials(features, 2)
    sums = memory.empty(_NAME, partials.shape[1:], partials)
    launch("batch_norm_sums", **given, partials=partials, sums=sums)
    grad_bias, grad_weight = sums[0].clone(), sums[1] * inverse_deviation
    # What reaches the features through their mean and their variance.
    if from_batch:
        level, slope = grad_bias / len(features), grad_weight * inverse_deviation / len(features)
    else:
        level = slope = torch.zeros_like(mean)
    grad_features = memory.empty(_NAME, features.shape, features)
    launch("batch_norm_backward", **given, level=level, slope=slope, grad_features=grad_features)
    return grad_features, grad_weight, grad_bias


def _differentiable_gradients(ctx: Any, grad_out: Tensor) -> list[Tensor | None]:
    """For create_graph=True, as torch's normalisation has derivatives of every order."""
    features, mean, variance, weight, bias = ctx.saved_tensors
    eps, from_batch, relu = ctx.options
    # Views, so that no hook on the tensors themselves runs twice.
    features, weight, bias = inputs = [t.view_as(t) for t in (features, weight, bias)]
    statistics = None if from_batch else (mean, variance)
    out = twins.batch_norm(features, weight, bias, eps, statistics, relu)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, grad_out, create_graph=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        grad_features, grad_weight, grad_bias = _differentiable_gradients(ctx, grad_out)
    else:
        grad_features, grad_weight, grad_bias = _batch_norm_gradients(
            grad_out, *ctx.saved_tensors, *ctx.options
        )
    return grad_features, None, None, grad_weight, grad_bias, None, None, None


def _fake_statistics(features: Tensor) -> tuple[Tensor, Tensor]:
    mean = features.new_empty(features.shape[1], dtype=memory.wide(features.dtype))
    return mean, torch.empty_like(mean)


batch_statistics = library.define(
    "sparse_batch_statistics(Tensor features) -> (Tensor, Tensor)", _statistics, _fake_statistics
)
batch_norm = library.define(
    f"sparse_batch_norm({_ARGUMENTS}) -> Tensor",
    _forward,
    lambda features, *_: features.new_empty(features.shape),
    _backward,
    library.save_tensors,
)
_batch_norm_gradients = library.define(
    f"sparse_batch_norm_gradients(Tensor grad_out, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda grad, features, *_: (features.new_empty(features.shape), *_fake_statistics(features)),
)
