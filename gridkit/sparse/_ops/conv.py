"""Convolution through a map, and its two gradients.

Each of the three is linear in both of its operands, and has the other two as its derivatives. So
there are derivatives of every order.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gridkit.native import arguments, library, memory
from gridkit.native.launch import Argument, launch, runs_cuda_code
from gridkit.sparse._ops import conv_plans
from gridkit.sparse._ops.maps import MAP_ARGUMENTS, inverse_of
from gridkit.sparse._ops.pairs import list_pairs, pairs_of
from gridkit.sparse._ops.segments import sparse_total
from gridkit.sparse._ops.sites import mirror_rows

_SHORT_SUM = 1024  # Rows that one float32 sum may take.
_NO_TAIL: dict[str, Argument] = {
    **dict.fromkeys(["mean", "variance", "gain", "shift", "residual"]),
    "eps": 0.0,
    "relu": False,
}


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor,
    *for_the_gradient: object,
    tail: dict[str, Argument] = _NO_TAIL,
    reverse: bool = False,
) -> Tensor:
    """With `reverse`, the offsets take the weight's rows from last to first."""
    _, group_in, channels = shape = weight.shape
    all_in, columns = features.shape[1], order.shape[0]
    if not 0 < group_in <= all_in:
        raise ValueError(
            "convolution: expected features [N, Cin] and a weight [K, Cin / groups, Cout], found "
            f"{list(features.shape)} and {list(shape)}."
        )
    groups = all_in // group_in
    # The kernels read a weight by rows or by columns, so most need no copy.
    offset, depth, column = weight.stride()
    if groups > 1 or group_in == channels == 1 or 1 not in (depth, column):
        weight = (weight.flip(0) if reverse else weight).contiguous()
        offset, depth, column = group_in * channels, channels, 1
    elif reverse:
        offset = -offset
    out = memory.empty("convolution", (columns, channels), features)
    given: dict[str, Argument] = {
        "features": features,
        "weight": (weight,),
        "strides": (offset, depth, column),
        "bias": bias,
        "table": table,
        "order": order,
        **tail,
        "plan": conv_plans.plan_forward(features, shape, groups, columns),
        "out": out,
    }
    launch("conv_forward", given)
    return out


def _convolve_with_tail(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor,
    *tail: Argument,
) -> Tensor:
    return _convolve(
        features, weight, bias, table, order, tail=dict(zip(_NO_TAIL, tail, strict=True))
    )


def _input_gradient(
    grad_out: Tensor,
    weight: Tensor,
    table: Tensor,
    order: Tensor,
    mirror: Sequence[int] | None,
    groups: int,
) -> Tensor:
    """The same convolution on the inverse map, with each group's weights transposed."""
    if groups == 1:
        transposed = weight.mT
    else:
        transposed = weight.unflatten(2, (groups, -1)).permute(0, 3, 2, 1).flatten(2)
    # In every cube, the opposites of the offsets are the offsets from last to first.
    offsets = weight.shape[0]
    reverse = mirror is not None and list(mirror) == list(range(offsets - 1, -1, -1))
    if mirror and not reverse:
        # With fewer axes, the mirror would index the channels, and abort a GPU.
        arguments.shaped("convolution", "a weight", weight, "K", "Cin", "Cout")
        transposed = transposed.index_select(0, mirror_rows(mirror, offsets, weight))
    return _convolve(grad_out, transposed, None, table, order, reverse=reverse)


def _weight_gradient(
    features: Tensor,
    grad_out: Tensor,
    table: Tensor,
    order: Tensor,
    groups: int,
    wide: bool = False,
    pairs: Tensor | None = None,
) -> Tensor:
    """Parts of the map are summed apart. No timing decides which, so that the bits repeat."""
    offsets, columns, channels = table.shape[0], order.shape[0], grad_out.shape[1]
    if offsets == 0 or not 0 < groups <= min(features.shape[1], channels):
        raise ValueError(
            f"convolution: expected an offset, and groups that each have a channel, found {offsets}"
            f" offsets and {groups} groups for {features.shape[1]} and {channels} channels."
        )
    shape = [offsets, features.shape[1] // groups, channels]
    out = memory.empty(
        "convolution", shape, features, torch.float32 if wide and features.itemsize == 2 else None
    )
    if pairs is None and runs_cuda_code(features.device):
        pairs = list_pairs(table, order)
    launch(
        "conv_weight_gradient",
        features=features,
        grad_out=grad_out,
        table=table,
        order=order,
        pairs=pairs,
        plan=conv_plans.plan_gradient(features, shape, groups, columns),
        out=out,
    )
    return out


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, *tables, ctx.mirror, master = inputs
    ctx.save_for_backward(features, weight, *tables, master)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, table, order, back_table, back_order, master = ctx.saved_tensors
    groups = features.shape[1] // weight.shape[1]
    grad_out = grad_out.contiguous()
    needs = ctx.needs_input_grad
    grad_features = grad_weight = grad_bias = grad_master = None
    if needs[0]:
        inverse = table, order
        if not ctx.mirror:
            inverse = inverse_of(table, order, back_table, back_order, features.shape[0])
        if master is not None and torch.is_grad_enabled():  # A second derivative must reach it.
            weight = master.to(weight.dtype)
        grad_features = sparse_conv_input_gradient(
            grad_out, weight, *inverse, ctx.mirror or [], groups
        )
    for_master = master is not None and needs[8]
    operands = features, grad_out, table, order, groups
    pairs = pairs_of(table, order) if needs[1] or for_master else None
    if needs[1]:
        grad_weight = sparse_conv_weight_gradient(*operands, False, pairs)
    if needs[2]:
        grad_bias = sparse_total(grad_out)
    if for_master:
        grad_master = sparse_conv_weight_gradient(*operands, True, pairs)
    return grad_features, grad_weight, grad_bias, None, None, None, None, None, grad_master


def _input_gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """`grad` has the shape of the convolution's features, and takes their place."""
    grad_out, weight, back_table, back_order = ctx.saved_tensors
    mirror, groups = ctx.options
    grad = grad.contiguous()
    table, order = back_table, back_order
    if not mirror:
        table, order = inverse_of(back_table, back_order, None, None, grad_out.shape[0])
    for_grad_out = for_weight = None
    if ctx.needs_input_grad[0]:
        maps = table, order, back_table, back_order
        for_grad_out = sparse_conv(grad, weight, None, *maps, mirror or None, None)
    if ctx.needs_input_grad[1]:
        for_weight = sparse_conv_weight_gradient(grad, grad_out, table, order, groups, False, None)
    return for_grad_out, for_weight, None, None, None, None


def _weight_gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """`grad` has the shape of the convolution's weight, and takes its place."""
    features, grad_out, table, order, *_ = ctx.saved_tensors
    groups = ctx.options[0]
    grad = grad.to(features.dtype).contiguous()
    for_features = for_grad_out = None
    if ctx.needs_input_grad[0]:
        inverse = inverse_of(table, order, None, None, features.shape[0])
        for_features = sparse_conv_input_gradient(grad_out, grad, *inverse, [], groups)
    if ctx.needs_input_grad[1]:
        for_grad_out = sparse_conv(features, grad, None, table, order, None, None, None, None)
    return for_features, for_grad_out, None, None, None, None, None


def _fake(
    features: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor, order: Tensor, *_: object
) -> Tensor:
    return features.new_empty(order.shape[0], weight.shape[2])


# With a mirror, the inverse map is the map itself, and holds offset k in row mirror[k].
# Under autocast, `master` is the float32 weight of which `weight` is a detached copy. It gets its
# gradient straight from the kernel's sums.
sparse_conv = library.define(
    f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {MAP_ARGUMENTS}, int[]? mirror, "
    "Tensor? master=None) -> Tensor",
    _convolve,
    _fake,
    _backward,
    _setup,
)
# For inference: with the arguments of sparse_batch_norm, and the bits of the two in a row.
sparse_conv_with_tail = library.define(
    "sparse_conv_with_tail(Tensor features, Tensor weight, Tensor? bias, Tensor table, "
    "Tensor order, Tensor? mean, Tensor? variance, Tensor? gain, Tensor? shift, Tensor? residual, "
    "float eps, bool relu) -> Tensor",
    _convolve_with_tail,
    _fake,
)
sparse_conv_input_gradient = library.define(
    "sparse_conv_input_gradient(Tensor grad_out, Tensor weight, Tensor table, Tensor order, "
    "int[]? mirror, SymInt groups) -> Tensor",
    _input_gradient,
    lambda grad, weight, table, order, mirror, groups: grad.new_empty(
        order.shape[0], weight.shape[1] * groups
    ),
    _input_gradient_backward,
    library.save_tensors,
)
sparse_conv_weight_gradient = library.define(
    "sparse_conv_weight_gradient(Tensor features, Tensor grad_out, Tensor table, Tensor order, "
    "SymInt groups, bool wide=False, Tensor? pairs=None) -> Tensor",
    _weight_gradient,
    lambda features, grad, table, order, groups, wide=False, *_: features.new_empty(
        (table.shape[0], features.shape[1] // groups, grad.shape[1]),
        dtype=memory.wide(features.dtype) if wide else None,
    ),
    _weight_gradient_backward,
    library.save_tensors,
)


class _ConvolveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        return torch.nn.functional.linear(features, weight[0].T, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        rows = torch.arange(features.shape[0], dtype=torch.int32, device=features.device)
        return (
            grad_out @ weight[0].T if ctx.needs_input_grad[0] else None,
            sparse_conv_weight_gradient(features, grad_out, rows[None], rows, 1, False, None),
            sparse_total(grad_out) if ctx.needs_input_grad[2] else None,
        )


def convolve_rows(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution with a weight `[1, Cin, Cout]`, in which each row reads only itself.

    For the weight's gradient, BLAS may add all rows into one float32 sum.
    """
    weight = weight.to(features.dtype)
    if weight.shape[1] != features.shape[1]:  # In groups.
        rows = torch.arange(features.shape[0], dtype=torch.int32, device=features.device)
        own = rows[None], rows
        return cast(Tensor, sparse_conv(features, weight, bias, *own, *own, None, None))
    is_short = not torch.compiler.is_compiling() and len(features) <= _SHORT_SUM
    if is_short or not (weight.requires_grad and torch.is_grad_enabled()):
        return torch.nn.functional.linear(features, weight[0].T, bias)
    out: Tensor = _ConvolveRows.apply(features, weight, bias)
    return out
