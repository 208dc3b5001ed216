"""Normalisation over the rows of each cloud, with the kernels of batch normalisation."""

from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import Argument, launch
from gridkit.sparse._ops.segments import reduce_rows, repeat_row, take_rows

_NAME = "normalisation"
_AFFINE = "Tensor? weight, Tensor? bias"
_OWN_STATISTICS: dict[str, Argument] = {"residual": None, "relu": False, "from_batch": True}


def _results(features: Tensor, items: Tensor | None, clouds: int) -> list[Any]:
    """The shapes and dtypes of the statistics, and of the entries and starts that group the rows.

    The rows whose item is out of range make one more cloud.
    """
    rows, channels = features.shape
    entries, starts, segments = (0, 0, 1) if items is None else (rows, clouds + 2, clouds + 1)
    statistics = [2, segments * channels], memory.wide(features.dtype)
    return [statistics, ([entries], torch.int32), ([starts], torch.int64)]


def _grouping(entries: Tensor, starts: Tensor) -> dict[str, Argument]:
    return (
        {"entries": entries, "starts": starts} if len(starts) else {"entries": None, "starts": None}
    )


def _forward(
    features: Tensor,
    items: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    clouds: int,
    group: int,
    eps: float,
) -> tuple[Tensor, ...]:
    out = memory.empty(_NAME, features.shape, features)
    statistics, entries, starts = (
        memory.empty(_NAME, shape, features, dtype)
        for shape, dtype in _results(features, items, clouds)
    )
    if items is not None:
        launch("group_rows", targets=items.long(), entries=entries, starts=starts)
    given: dict[str, Argument] = {
        "features": features,
        "group": group,
        "gain": weight,
        "shift": bias,
        "eps": eps,
    }
    running: dict[str, Argument] = {
        "mean": None,
        "variance": None,
        "batches": None,
        "momentum": 0.0,
    }
    results = {"statistics": statistics, "out": out}
    launch(
        "batch_norm",
        {**given, **_grouping(entries, starts), **_OWN_STATISTICS, **running, **results},
    )
    return out, statistics, entries, starts


def _gradients(
    grad_out: Tensor,
    features: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    entries: Tensor,
    starts: Tensor,
    group: int,
    eps: float,
) -> list[Tensor]:
    """Those of the features, and of such of the weight and the bias as exist."""
    inputs = {"features": features, "gain": weight, "shift": bias}
    gradients = {
        f"grad_{name}": None if given is None else memory.empty(_NAME, given.shape, given)
        for name, given in inputs.items()
    }
    others: dict[str, Argument] = {
        "grad_out": grad_out,
        "statistics": statistics,
        "group": group,
        "eps": eps,
        "grad_residual": None,
    }
    launch(
        "batch_norm_backward",
        {**inputs, **others, **_grouping(entries, starts), **_OWN_STATISTICS, **gradients},
    )
    return [gradient for gradient in gradients.values() if gradient is not None]


def _in_steps(
    features: Tensor,
    items: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    clouds: int,
    group: int,
    eps: float,
) -> Tensor:
    """The same result from operators that have derivatives of every order."""

    def mean(values: Tensor) -> Tensor:
        groups = reduce_rows(values, items, clouds, "mean").unflatten(1, (-1, group))
        # In float64, the mean of equal values is exact.
        means = groups.double().mean(2, keepdim=True).to(values.dtype)
        return take_rows(means.expand_as(groups).flatten(1), items)

    wide = features.to(memory.wide(features.dtype))
    centred = wide - mean(wide)
    out = centred * (mean(centred * centred) + eps).rsqrt()
    out = out if weight is None else out * repeat_row(weight.to(out), out)
    out = out if bias is None else out + repeat_row(bias.to(out), out)
    return out.to(features.dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Or torch would fill a gradient for each of those.


def _differentiable_gradients(
    grad_out: Tensor, inputs: list[Any], items: Tensor | None, options: tuple[int, int, float]
) -> list[Tensor | None]:
    """For create_graph=True."""
    # Views, so that no hook on the tensors themselves runs twice.
    features, weight, bias = inputs = [t if t is None else t.view_as(t) for t in inputs]
    items = features.new_zeros(len(features), dtype=torch.int64) if items is None else items.long()
    out = _in_steps(features, items, weight, bias, *options)
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, grad_out, create_graph=True))
    return [next(found) if t is not None and t.requires_grad else None for t in inputs]


def _backward(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 7
    features, items, weight, bias, *kept = ctx.saved_tensors
    inputs = [features, weight, bias]
    if torch.is_grad_enabled():
        gradients = _differentiable_gradients(grad_out, inputs, items, ctx.options)
    else:
        found = iter(_cloud_norm_gradients(grad_out, *inputs, *kept, *ctx.options[1:]))
        gradients = [None if given is None else next(found) for given in inputs]
    return gradients[0], None, *gradients[1:], None, None, None


# Without `items`, all rows are one cloud.
_cloud_norm = library.define(
    f"sparse_cloud_norm(Tensor features, Tensor? items, {_AFFINE}, SymInt clouds, SymInt group, "
    "float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    lambda features, items, weight, bias, clouds, *_: (
        features.new_empty(features.shape),
        *(
            features.new_empty(shape, dtype=dtype)
            for shape, dtype in _results(features, items, clouds)
        ),
    ),
    _backward,
    _setup,
)
_cloud_norm_gradients = library.define(
    f"sparse_cloud_norm_gradients(Tensor grad_out, Tensor features, {_AFFINE}, Tensor statistics, "
    "Tensor entries, Tensor starts, SymInt group, float eps) -> Tensor[]",
    _gradients,
    lambda grad, *rest: [given.new_empty(given.shape) for given in rest[:3] if given is not None],
)


def standardize(
    features: Tensor,
    items: Tensor,
    clouds: int,
    eps: float,
    group: int = 1,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """To mean 0 and variance 1 in each `group` of channels, over the rows of each item."""
    wide = memory.wide(features.dtype)
    weight, bias = (
        t if t is None or t.dtype == features.dtype else t.to(wide) for t in (weight, bias)
    )
    is_one = not torch.compiler.is_compiling() and isinstance(clouds, int) and clouds == 1
    out: Tensor = _cloud_norm(
        features, None if is_one else items, weight, bias, clouds, group, eps
    )[0]
    return out
