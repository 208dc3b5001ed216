"""Sums and maxima over the windows of a map."""

from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch
from gridkit.sparse._ops.maps import MAP_ARGUMENTS, inverse_of


def _result(features: Tensor, order: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return memory.empty("pooling", [order.shape[0], features.shape[1]], features, dtype)


def _fake(features: Tensor, table: Tensor, order: Tensor, *_: object) -> Tensor:
    return features.new_empty(order.shape[0], features.shape[1])


def _sum(features: Tensor, table: Tensor, order: Tensor, *_: object) -> Tensor:
    out = _result(features, order)
    launch("pool_sum", features=features, table=table, order=order, out=out)
    return out


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    features, *maps = inputs
    ctx.rows = features.shape[0]
    winners = None if isinstance(output, Tensor) else output[1]  # Only a maximum has them.
    ctx.save_for_backward(*maps, winners)


def _sum_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    table, order, back_table, back_order, _ = ctx.saved_tensors
    inverse = inverse_of(table, order, back_table, back_order, ctx.rows)
    return sparse_pool_sum(grad_out, *inverse, table, order), None, None, None, None


sparse_pool_sum = library.define(
    f"sparse_pool_sum(Tensor features, {MAP_ARGUMENTS}) -> Tensor",
    _sum,
    _fake,
    _sum_backward,
    _setup,
)


def _max(features: Tensor, table: Tensor, order: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out, winners = _result(features, order), _result(features, order, torch.int32)
    launch("pool_max", features=features, table=table, order=order, out=out, winners=winners)
    return out, winners


def _max_gradient(grad_out: Tensor, table: Tensor, order: Tensor, winners: Tensor) -> Tensor:
    grad_features = _result(grad_out, order)
    launch(
        "pool_max_backward",
        grad_out=grad_out,
        winners=winners,
        table=table,
        order=order,
        grad_features=grad_features,
    )
    return grad_features


def _max_backward(ctx: Any, grad_out: Tensor, _: object) -> tuple[Tensor | None, ...]:
    table, order, back_table, back_order, winners = ctx.saved_tensors
    inverse = inverse_of(table, order, back_table, back_order, ctx.rows)
    return sparse_pool_max_gradient(grad_out, *inverse, winners), None, None, None, None


def _max_gradient_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[3])


def _max_gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Each window reads `grad` where its maximum was, and an empty one reads a row of zeros."""
    (winners,) = ctx.saved_tensors
    padded = torch.nn.functional.pad(grad, (0, 0, 1, 1))
    # An index that is out of range would abort a GPU.
    rows = (winners.long() + 1).clamp(0, grad.shape[0] + 1)
    return padded.gather(0, rows), None, None, None


sparse_pool_max = library.define(
    f"sparse_pool_max(Tensor features, {MAP_ARGUMENTS}) -> (Tensor, Tensor)",
    _max,
    lambda *args: (_fake(*args), _fake(*args).int()),
    _max_backward,
    _setup,
)
sparse_pool_max_gradient = library.define(
    "sparse_pool_max_gradient(Tensor grad_out, Tensor table, Tensor order, Tensor winners) "
    "-> Tensor",
    _max_gradient,
    _fake,
    _max_gradient_backward,
    _max_gradient_setup,
)
