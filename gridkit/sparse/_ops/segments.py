"""Reductions of rows into other rows, in a fixed order and without atomics."""

from typing import Any, cast

import torch
from torch import Tensor

from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch
from gridkit.sparse._ops.pool import sparse_pool_max_gradient

REDUCTIONS = ("mean", "sum", "max", "first")


def _result(values: Tensor, count: int, narrows: bool) -> Tensor:
    dtype = None if narrows else memory.wide(values.dtype)
    return memory.empty("reduction", [count, values.shape[1]], values, dtype)


def _result_fake(values: Tensor, count: int, narrows: bool) -> Tensor:
    return values.new_empty(
        count, values.shape[1], dtype=None if narrows else memory.wide(values.dtype)
    )


def _sum(
    values: Tensor,
    source: Tensor | None,
    target: Tensor | None,
    weights: Tensor | None,
    count: int,
    each: int = 1,
    narrows: bool = False,
) -> Tensor:
    out = _result(values, count, narrows)
    if source is None and target is None:
        source = torch.arange(count * each, device=values.device)
    source = None if source is None else source.long()
    given = {"values": values, "sources": source, "each": each, "weights": weights, "out": out}
    if target is None:
        launch("gather_rows", **given, divisors=None)
    else:
        launch("sum_rows", **given, targets=target.long(), sizes=None)
    return out


def _sum_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, source, target, weights, _, ctx.each, _ = inputs
    ctx.rows, ctx.dtype = values.shape[0], values.dtype
    ctx.save_for_backward(values if ctx.needs_input_grad[3] else None, source, target, weights)


def _of_entries(values: Tensor, rows: Tensor | None, each: int) -> Tensor:
    taken = take_rows(values, rows)
    return taken.repeat_interleave(each, 0) if rows is None and each > 1 else taken


def _sum_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    values, source, target, weights = ctx.saved_tensors
    grad_values = grad_weights = None
    if ctx.needs_input_grad[0]:
        narrows = grad_out.dtype == ctx.dtype
        summed = sparse_sum_rows(grad_out, target, source, weights, ctx.rows, ctx.each, narrows)
        grad_values = summed.to(ctx.dtype)
    if ctx.needs_input_grad[3]:
        products = _of_entries(grad_out, target, ctx.each) * _of_entries(values, source, ctx.each)
        grad_weights = products.sum(1)
    return grad_values, None, None, grad_weights, None, None, None


# out[target[e]] += weights[e] * values[source[e]], in float32 or float64 unless it `narrows` to the
# values' dtype. An index that is left out is e // each, and an entry with one that is out of range
# is skipped.
sparse_sum_rows = library.define(
    "sparse_sum_rows(Tensor values, Tensor? source, Tensor? target, Tensor? weights, SymInt count, "
    "int each=1, bool narrows=False) -> Tensor",
    _sum,
    lambda values, source, target, weights, count, each=1, narrows=False: _result_fake(
        values, count, narrows
    ),
    _sum_backward,
    _sum_setup,
)


def _mean(
    values: Tensor, target: Tensor, count: int, narrows: bool = False
) -> tuple[Tensor, Tensor]:
    out = _result(values, count, narrows)
    sizes = memory.empty("reduction", [count], values, torch.int64)
    plain = {"sources": None, "each": 1, "weights": None}
    launch("sum_rows", values=values, **plain, targets=target.long(), sizes=sizes, out=out)
    return out, sizes


def _mean_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(inputs[1], output[1])
    ctx.set_materialize_grads(False)  # Or torch would fill a gradient for the sizes.


def _mean_backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return None, None, None, None
    return _sparse_mean_gradient(grad_out, *ctx.saved_tensors).to(ctx.dtype), None, None, None


# The means, and what each sum was divided by.
_sparse_mean_rows = library.define(
    "sparse_mean_rows(Tensor values, Tensor target, SymInt count, bool narrows=False) "
    "-> (Tensor, Tensor)",
    _mean,
    lambda values, target, count, narrows=False: (
        _result_fake(values, count, narrows),
        target.new_empty(count, dtype=torch.int64),
    ),
    _mean_backward,
    _mean_setup,
)


def _mean_gradient(grad_out: Tensor, target: Tensor, sizes: Tensor) -> Tensor:
    out = _result(grad_out, target.shape[0], True)
    launch(
        "gather_rows",
        values=grad_out,
        sources=target.long(),
        each=1,
        weights=None,
        divisors=sizes,
        out=out,
    )
    return out


def _mean_gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    _, target, sizes = ctx.saved_tensors
    return _sparse_mean_rows(grad, target, sizes.shape[0], True)[0], None, None


_sparse_mean_gradient = library.define(
    "sparse_mean_rows_gradient(Tensor grad_out, Tensor target, Tensor divisors) -> Tensor",
    _mean_gradient,
    lambda grad_out, target, sizes: _result_fake(grad_out, target.shape[0], True),
    _mean_gradient_backward,
    library.save_tensors,
)


def _total(values: Tensor) -> Tensor:
    """On the CPU, the bits of torch's own sum would depend on the number of threads."""
    arguments.floats("reduction", "values", values, "N", "C")
    if values.is_cuda:
        return values.sum(0)
    out = _result(values, 1, True)
    plain = {"sources": None, "each": 1, "weights": None}
    launch("sum_rows", values=values, **plain, targets=None, sizes=None, out=out)
    return out[0]


def _total_setup(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.rows = inputs[0].shape[0]


# The sum of all rows, as for the gradient of a bias.
sparse_total = library.define(
    "sparse_total(Tensor values) -> Tensor",
    _total,
    lambda values: values.new_empty(values.shape[1]),
    lambda ctx, grad_out: grad_out.expand(ctx.rows, -1),
    _total_setup,
)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row: Tensor, like: Tensor) -> Tensor:
        return row.clone().expand_as(like)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return sparse_total(grad_out), None


def repeat_row(row: Tensor, like: Tensor) -> Tensor:
    """`row.expand_as(like)`, with a gradient whose bits repeat."""
    repeated: Tensor = _Repeat.apply(row, like.detach())
    return repeated


def _max(values: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
    out = _result(values, count, True)
    winners = memory.empty("reduction", out.shape, values, torch.int32)
    launch("max_rows", values=values, targets=target.long(), out=out, winners=winners)
    return out, winners


def _max_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])


def _max_backward(ctx: Any, grad_out: Tensor, _: object) -> tuple[Tensor, None, None]:
    target, winners = ctx.saved_tensors
    # As for a pooling, whose inverse map has one offset: each row's target.
    order = torch.arange(target.shape[0], dtype=torch.int32, device=target.device)
    return sparse_pool_max_gradient(grad_out, target.int()[None], order, winners), None, None


def _max_fake(values: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
    out = values.new_empty(count, values.shape[1])
    return out, out.int()


_sparse_max_rows = library.define(
    "sparse_max_rows(Tensor values, Tensor target, SymInt count) -> (Tensor, Tensor)",
    _max,
    _max_fake,
    _max_backward,
    _max_setup,
)


def take_rows(values: Tensor, rows: Tensor | None, narrows: bool = False) -> Tensor:
    """`values[rows]`, with zeros for -1 and a gradient whose bits repeat.

    It is in float32 or float64, unless it `narrows` to the values' dtype.
    """
    count = values.shape[0] if rows is None else rows.shape[0]
    taken: Tensor = sparse_sum_rows(values, rows, None, None, count, 1, narrows)
    return taken


def blend_rows(values: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each line of `rows` `[M, K]`, which skips -1, in the values' dtype."""
    entries = rows.flatten(), None, weights.flatten().to(memory.wide(values.dtype))
    blended: Tensor = sparse_sum_rows(values, *entries, rows.shape[0], int(rows.shape[1]), True)
    return blended


def reduce_rows(values: Tensor, target: Tensor, count: int, how: str) -> Tensor:
    """The mean, sum or max of the rows with each target. Where there are none, it is 0."""
    if how == "max":
        return cast(Tensor, _sparse_max_rows(values, target, count)[0])
    if how == "mean":
        return cast(Tensor, _sparse_mean_rows(values, target, count, True)[0])
    return cast(Tensor, sparse_sum_rows(values, None, target, None, count, 1, True))


def merge_rows(features: Tensor, rows: Tensor, firsts: Tensor, how: str) -> Tensor:
    """The features of the distinct sites, given each row's site and each site's first row."""
    if how == "first":
        return features.index_select(0, firsts)
    return reduce_rows(features, rows, firsts.shape[0], how)
