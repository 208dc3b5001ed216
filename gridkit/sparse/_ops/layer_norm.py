"""torch's layer normalisation, with gradients that stay accurate over millions of rows.

On the CPU, torch adds all of a thread's rows into one float32 sum for each parameter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch

_NAME = "layer normalisation"


def _torch_gradients(
    grad_out: Tensor, features: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor
) -> Any:
    return torch.ops.aten.native_layer_norm_backward(
        grad_out, features, weight.shape, mean, scale, weight, bias, [True] * 3
    )


def _gradients(
    grad_out: Tensor, features: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor
) -> Any:
    """Those of the features, the weight and the bias."""
    arguments.floats(_NAME, "features", features, "N", "C")
    if features.is_cuda:
        # torch does not check these, and its kernel would read past their ends.
        arguments.shaped(_NAME, "a gradient", grad_out, *features.shape)
        arguments.shaped(_NAME, "means", mean, len(features), 1)
        arguments.shaped(_NAME, "scales", scale, len(features), 1)
        return _torch_gradients(
            grad_out, features, mean.contiguous(), scale.contiguous(), weight, bias
        )
    sums = memory.empty(_NAME, [2, features.shape[1]], features)
    grad_features = memory.empty(_NAME, features.shape, features)
    launch(
        "layer_norm_backward",
        grad_out=grad_out,
        features=features,
        mean=mean,
        scale=scale,
        weight=weight,
        sums=sums,
        grad_features=grad_features,
    )
    return grad_features, sums[1].clone(), sums[0].clone()


_layer_norm_gradients = library.define(
    "sparse_layer_norm_gradients(Tensor grad_out, Tensor features, Tensor mean, Tensor scale, "
    "Tensor weight, Tensor bias) -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda grad, features, mean, scale, weight, bias: tuple(
        like.new_empty(like.shape) for like in (features, weight, bias)
    ),
)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out, mean, scale = torch.native_layer_norm(features, weight.shape, weight, bias, eps)
        ctx.save_for_backward(features, mean, scale, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        # For create_graph=True, only torch's have derivatives of their own.
        gradients = _torch_gradients if torch.is_grad_enabled() else _layer_norm_gradients
        return *gradients(grad_out, *ctx.saved_tensors), None


def _takes_ordinary_gradients(*tensors: Tensor) -> bool:
    """Tracers, transforms and subclasses get torch's own operator, which they know."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or not torch.is_grad_enabled():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return all(type(t) in (Tensor, torch.nn.Parameter) and not t.is_meta for t in tensors)


def layer_norm(features: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Over the channels of features `[N, C]` in float32 or float64."""
    if weight is None or bias is None or not _takes_ordinary_gradients(features, weight, bias):
        return torch.nn.functional.layer_norm(features, features.shape[1:], weight, bias, eps)
    out: Tensor = _LayerNorm.apply(features, weight, bias, eps)
    return out
