"""Tells torch's FlopCounterMode what a convolution and its two gradients cost."""

from torch import Tensor, ops
from torch.utils.flop_counter import register_flop_formula

from gridkit.native import streams
from gridkit.sparse._ops import conv  # noqa: F401  It defines the operators.
from gridkit.sparse._ops.maps import Map, count_pairs


def _flops(table: Tensor, order: Tensor, weight: Tensor, result: Tensor) -> int:
    """A product and a sum for each pair and each weight of its offset."""
    # Fake tensors are of a subclass. They have no values, nor has work that is being captured.
    is_real = type(table) is Tensor and type(result) is Tensor and not table.is_meta
    if is_real and not streams.capturing(table.device):
        pairs = count_pairs(Map(table, order))
    else:
        pairs = table.shape[0] * order.shape[0]
    return 2 * pairs * weight.shape[1] * weight.shape[2]


@register_flop_formula([ops.gridkit.sparse_conv, ops.gridkit.sparse_conv_with_tail], get_raw=True)
def _forward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor,
    *_: object,
    out_val: Tensor,
) -> int:
    return _flops(table, order, weight, out_val)


@register_flop_formula(ops.gridkit.sparse_conv_input_gradient, get_raw=True)
def _input_gradient(
    grad_out: Tensor, weight: Tensor, table: Tensor, order: Tensor, *_: object, out_val: Tensor
) -> int:
    return _flops(table, order, weight, out_val)


@register_flop_formula(ops.gridkit.sparse_conv_weight_gradient, get_raw=True)
def _weight_gradient(
    features: Tensor, grad_out: Tensor, table: Tensor, order: Tensor, *_: object, out_val: Tensor
) -> int:
    return _flops(table, order, weight=out_val, result=out_val)
