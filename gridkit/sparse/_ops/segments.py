"""Reductions of rows into other rows, in a fixed order and without atomics."""

import math
from typing import Any

import torch
from torch import Tensor

from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch, runs_cuda_code
from gridkit.sparse._ops.levels import sparse_distinct

REDUCTIONS = ("mean", "sum", "max", "first")

# Long segments are reduced in pieces of this length: one thread does not walk a whole cloud, and
# rounding does not pile up.
_PIECE = 256


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _pieces(target: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The entries by target, where each piece starts in them, and each segment in the pieces."""
    starts = memory.empty("reduction", [count + 1], target, torch.int64)
    pieces = len(starts) + math.ceil(len(target) / _PIECE)
    cuts = memory.empty("reduction", [pieces], target, torch.int64)
    outputs = {"cuts": cuts, "starts": starts}
    if runs_cuda_code(target.device):
        # Sorting 32-bit keys takes half the passes.
        ordered, entries = target.int().sort(stable=True)
        launch("cut_segments", targets=ordered, piece=_PIECE, entries=None, **outputs)
    else:
        entries = memory.empty("reduction", [len(target)], target, torch.int64)
        launch("cut_segments", targets=target.long(), piece=_PIECE, entries=entries, **outputs)
    return entries, cuts, starts


def _segment_sum(
    values: Tensor, rows: Tensor | None, weights: Tensor | None, starts: Tensor, dtype: torch.dtype
) -> Tensor:
    out = memory.empty("reduction", [len(starts) - 1, values.shape[1]], values, dtype)
    launch("segment_sum", values=values, rows=rows, weights=weights, starts=starts, out=out)
    return out


def _add_pieces(
    sums: Tensor, starts: Tensor, divisors: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = memory.empty("reduction", [len(starts) - 1, sums.shape[1]], sums, dtype)
    launch("add_pieces", sums=sums, starts=starts, divisors=divisors, out=out)
    return out


def _check_entries(count: int, *lists: Tensor | None) -> None:
    """torch's indexing would abort a GPU at the end of a list that is too short."""
    for given in lists:
        if given is not None and given.shape != (count,):
            raise ValueError(
                f"reduction: expected a source and a weight for each of {count} entries, found a "
                f"list of shape {list(given.shape)}."
            )


def _sum(
    values: Tensor, source: Tensor | None, target: Tensor | None, weights: Tensor | None, count: int
) -> Tensor:
    memory.check_size("reduction", [count], values, torch.int64)
    _check_entries(count if target is None else len(target), source, weights)
    wide = memory.wide(values.dtype)
    if target is None:
        source = _arange(count, values) if source is None else source
        return _segment_sum(values, source, weights, _arange(count + 1, values), wide)
    entries, cuts, starts = _pieces(target, count)
    rows = entries if source is None else source[entries]
    sums = _segment_sum(values, rows, None if weights is None else weights[entries], cuts, wide)
    return _add_pieces(sums, starts, None, wide)


def _sum_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, source, target, weights, _ = inputs
    ctx.rows, ctx.dtype = values.shape[0], values.dtype
    ctx.save_for_backward(values if ctx.needs_input_grad[3] else None, source, target, weights)


def _sum_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    values, source, target, weights = ctx.saved_tensors
    grad_values = grad_weights = None
    if ctx.needs_input_grad[0]:
        summed = torch.ops.gridkit.sparse_sum_rows(grad_out, target, source, weights, ctx.rows)
        grad_values = summed.to(ctx.dtype)
    if ctx.needs_input_grad[3]:
        grad_weights = (take_rows(grad_out, target) * take_rows(values, source)).sum(1)
    return grad_values, None, None, grad_weights, None


# out[target[e]] += weights[e] * values[source[e]], in float32 or float64. An index that is left out
# counts from 0, and an entry with one that is out of range is skipped.
library.define(
    "sparse_sum_rows(Tensor values, Tensor? source, Tensor? target, Tensor? weights, SymInt count) "
    "-> Tensor",
    _sum,
    lambda values, source, target, weights, count: values.new_empty(
        count, values.shape[1], dtype=memory.wide(values.dtype)
    ),
    _sum_backward,
    _sum_setup,
)


def _mean(values: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """All in float64, as a norm would magnify even the last bit of a constant channel's mean."""
    memory.check_size("reduction", [count], values, torch.int64)
    entries, cuts, starts = _pieces(target, count)
    sizes = cuts.index_select(0, starts).diff().clamp_(min=1)
    sums = _segment_sum(values, entries, None, cuts, torch.float64)
    return _add_pieces(sums, starts, sizes, memory.wide(values.dtype)), sizes


def _mean_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(inputs[1], output[1])


def _mean_backward(ctx: Any, grad_out: Tensor, _: object) -> tuple[Tensor, None, None]:
    target, sizes = ctx.saved_tensors
    return take_rows(grad_out / sizes[:, None], target).to(ctx.dtype), None, None


def _mean_fake(values: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
    means = values.new_empty(count, values.shape[1], dtype=memory.wide(values.dtype))
    return means, target.new_empty(count, dtype=torch.int64)


# The means in float32 or float64, and what each sum was divided by.
library.define(
    "sparse_mean_rows(Tensor values, Tensor target, SymInt count) -> (Tensor, Tensor)",
    _mean,
    _mean_fake,
    _mean_backward,
    _mean_setup,
)


def _total(values: Tensor) -> Tensor:
    """On the CPU, the bits of torch's own sum would depend on the number of threads."""
    arguments.floats("reduction", "values", values, "N", "C")
    if values.is_cuda:
        return values.sum(0)
    wide = memory.wide(values.dtype)
    cuts = torch.arange(0, len(values) + _PIECE, _PIECE, device=values.device)
    sums = _segment_sum(values, None, None, cuts, wide)
    return _add_pieces(sums, cuts.new_tensor([0, len(sums)]), None, wide)[0].to(values.dtype)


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


def _segment_max(values: Tensor, rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    shape = [len(starts) - 1, values.shape[1]]
    out = memory.empty("reduction", shape, values)
    winners = memory.empty("reduction", shape, values, torch.int32)
    launch("segment_max", values=values, rows=rows, starts=starts, out=out, winners=winners)
    return out, winners


def _max(values: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if count < 1 and len(target) > 0:
        raise ValueError(f"reduction: expected a row for the targets to name, found {count} rows.")
    memory.check_size("reduction", [count], values, torch.int64)
    entries, cuts, starts = _pieces(target, count)
    partial, rows = _segment_max(values, entries, cuts)
    filled = torch.where(cuts.diff() > 0, _arange(len(partial), values), -1)
    out, pieces = _segment_max(partial, filled, starts)
    # The second pass names the winning piece, and the first the row that won within it.
    winners = rows.gather(0, pieces.clamp(min=0).long())
    return out, torch.where(pieces < 0, -1, winners)


def _max_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])


def _max_backward(ctx: Any, grad_out: Tensor, _: object) -> tuple[Tensor, None, None]:
    target, winners = ctx.saved_tensors
    # A row whose target is out of range has won nowhere, and would abort index_select on a GPU.
    target = target.clamp(0, winners.shape[0] - 1)
    won = winners.index_select(0, target) == _arange(target.shape[0], target)[:, None]
    return torch.where(won, grad_out.index_select(0, target), 0), None, None


def _max_fake(values: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
    out = values.new_empty(count, values.shape[1])
    return out, out.int()


library.define(
    "sparse_max_rows(Tensor values, Tensor target, SymInt count) -> (Tensor, Tensor)",
    _max,
    _max_fake,
    _max_backward,
    _max_setup,
)


def take_rows(values: Tensor, rows: Tensor | None) -> Tensor:
    """`values[rows]` in float32 or float64, with zeros for -1 and a gradient whose bits repeat."""
    count = values.shape[0] if rows is None else rows.shape[0]
    taken: Tensor = torch.ops.gridkit.sparse_sum_rows(values, rows, None, None, count)
    return taken


def reduce_rows(values: Tensor, target: Tensor, count: int, how: str) -> Tensor:
    """The mean, sum or max of the rows with each target. Where there are none, it is 0."""
    if how == "max":
        largest: Tensor = torch.ops.gridkit.sparse_max_rows(values, target, count)[0]
        return largest
    if how == "mean":
        out: Tensor = torch.ops.gridkit.sparse_mean_rows(values, target, count)[0]
    else:
        out = torch.ops.gridkit.sparse_sum_rows(values, None, target, None, count)
    return out.to(values.dtype)


def merge_duplicates(features: Tensor, coords: Tensor, how: str) -> tuple[Tensor, Tensor, Tensor]:
    """The features and coordinates of the distinct sites, and each given row's site."""
    sites, rows, firsts = sparse_distinct(coords)
    if how == "first":
        return features.index_select(0, firsts), sites, rows
    return reduce_rows(features, rows, sites.shape[0], how), sites, rows
