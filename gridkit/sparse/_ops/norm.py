"""Batch normalisation of rows, with an optional residual and ReLU in the same pass."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch
from gridkit.reference import sparse as twins

_NAME = "batch normalisation"
_TAIL = "Tensor? weight, Tensor? bias, Tensor? residual, float eps, bool relu, bool from_batch"
_exists: Any = functools.partial(operator.is_not, None)


def _forward(
    features: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    relu: bool,
    from_batch: bool,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor]:
    """The result, and the mean and the variance that it used.

    `from_batch`, those are the features' own, and they update any running ones in place.
    """
    out = memory.empty(_NAME, features.shape, features)
    wide = torch.promote_types(out.dtype, torch.float32)
    statistics = out.new_empty((2, *out.shape[1:]), dtype=wide)
    launch(
        "batch_norm",
        features=features,
        entries=None,
        starts=None,
        group=1,
        mean=mean,
        variance=variance,
        gain=weight,
        shift=bias,
        eps=eps,
        residual=residual,
        relu=relu,
        from_batch=from_batch,
        batches=batches,
        momentum=momentum,
        statistics=statistics,
        out=out,
    )
    return out, statistics


def _gradients(
    grad_out: Tensor,
    features: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    relu: bool,
    from_batch: bool,
) -> list[Tensor]:
    """Those of the features, and of such of the weight, the bias and the residual as exist."""
    gradients = [
        memory.empty(_NAME, features.shape, features),
        None if weight is None else weight.new_empty(weight.shape),
        None if bias is None else bias.new_empty(bias.shape),
        None if residual is None else memory.empty(_NAME, residual.shape, residual),
    ]
    launch(
        "batch_norm_backward",
        grad_out=grad_out,
        features=features,
        entries=None,
        starts=None,
        group=1,
        statistics=statistics,
        gain=weight,
        shift=bias,
        eps=eps,
        residual=residual,
        relu=relu,
        from_batch=from_batch,
        grad_features=gradients[0],
        grad_gain=gradients[1],
        grad_shift=gradients[2],
        grad_residual=gradients[3],
    )
    return list(filter(_exists, gradients))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    features, weight, bias, residual, *ctx.options = inputs[:7]
    # Only a ReLU makes the gradients depend on the residual.
    ctx.save_for_backward(features, output[1], weight, bias, residual if inputs[5] else None)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Or torch would fill a gradient for the statistics.


def _differentiable_gradients(
    grad_out: Tensor, saved: tuple[Any, ...], eps: float, relu: bool, from_batch: bool
) -> list[Tensor | None]:
    """For create_graph=True, as torch's normalisation has derivatives of every order."""
    features, statistics, *others = saved
    # Views, so that no hook on the tensors themselves runs twice.
    inputs: list[Any] = [
        None if given is None else given.view_as(given) for given in (features, *others)
    ]
    features, weight, bias, residual = inputs
    used = None if from_batch else statistics.unbind()
    out = twins.batch_norm(features, weight, bias, eps, used, relu, residual)
    given = [tensor for tensor in inputs if tensor is not None]
    wanted = [tensor for tensor in given if tensor.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, grad_out, create_graph=True) if wanted else ())
    return [next(found) if tensor.requires_grad else None for tensor in given]


def _backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 11
    _, _, weight, bias, residual = saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        found = iter(_differentiable_gradients(grad_out, saved, *ctx.options))
    else:
        found = iter(_batch_norm_gradients(grad_out, *saved, *ctx.options))
    return (
        next(found),
        None if weight is None else next(found),
        None if bias is None else next(found),
        (grad_out if residual is None else next(found)) if ctx.needs_input_grad[3] else None,
        *[None] * 7,
    )


batch_norm = library.define(
    f"sparse_batch_norm(Tensor features, {_TAIL}, Tensor(a!)? mean, Tensor(b!)? variance, "
    "Tensor(c!)? batches, float momentum) -> (Tensor, Tensor)",
    _forward,
    lambda features, *_: (
        features.new_empty(features.shape),
        features.new_empty(2, features.shape[1], dtype=memory.wide(features.dtype)),
    ),
    _backward,
    _setup,
)
_batch_norm_gradients = library.define(
    f"sparse_batch_norm_gradients(Tensor grad_out, Tensor features, Tensor statistics, {_TAIL}) "
    "-> Tensor[]",
    _gradients,
    lambda grad, features, statistics, *rest: [
        given.new_empty(given.shape) for given in (features, *rest[:3]) if given is not None
    ],
)
