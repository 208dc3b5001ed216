"""Which of torch's operators may run on tensors with spare rows. All others are refused."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.sparse._graphed.refusals import Refusal
from gridkit.sparse._graphed.rows import Ledger

Named = dict[str, Any]  # An operator's arguments.

# No element of a result comes from another row. torch tags most such operators as pointwise.
_BY_ELEMENT = """
    _prelu_kernel _to_copy alias bernoulli celu clone copy detach elu fill floor_divide gelu
    hardshrink hardsigmoid hardswish hardtanh leaky_relu lift_fresh log_sigmoid_forward masked_fill
    mish native_dropout normal rrelu_with_noise softplus softshrink threshold uniform zero
    empty empty_like empty_strided full full_like new_empty new_empty_strided new_full new_ones
    new_zeros ones ones_like rand rand_like randn randn_like zeros zeros_like
    expand permute stack t transpose unsqueeze
"""
# They work along the axes that their argument `dim` or `dims` names, or along all without one.
_ALONG_AXES = """
    _log_softmax _softmax _safe_softmax all amax amin aminmax any argmax argmin cat count_nonzero
    cumprod cumsum flip glu kthvalue linalg_cross linalg_vector_norm logcumsumexp logsumexp max mean
    median min mode nansum norm prod roll select slice sort split split_with_sizes std std_mean sum
    topk unbind unfold unsafe_split var var_mean
"""
_RESHAPING = {"view", "_unsafe_view", "_reshape_alias"}
# The argument whose last axis each product sums over.
_PRODUCTS = dict.fromkeys(["mm", "bmm", "mv"], "self")
_PRODUCTS |= {"addmm": "mat1", "_addmm_activation": "mat1", "baddbmm": "batch1", "addmv": "mat"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "aminmax", "max", "min", "any", "all"}
# Each row looks something up in this argument, which must be whole.
_LOOKUPS = {"bucketize": "boundaries", "searchsorted": "sorted_sequence"}
_SAMPLERS = {"grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"}
_MOST_MEMBERS = 256  # For isin, which then holds a flag for each of them in each row.
# The arguments in which a capacity stands for the size of an axis.
_SIZES = {"size", "stride", "repeats", "N"}

BY_ELEMENT, ALONG_AXES = set(_BY_ELEMENT.split()), set(_ALONG_AXES.split())


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [] if packet is None else [getattr(packet, one) for one in packet.overloads()]
    # max and min have a pointwise form too, and reach here in their other ones.
    return name not in ALONG_AXES and any(torch.Tag.pointwise in op.tags for op in overloads)


def axes_named(given: Named, tensor: Tensor) -> list[int]:
    found = next((given[key] for key in ("dim", "dims", "dimension") if key in given), None)
    found = [found] if isinstance(found, int) else found
    return [axis % max(1, tensor.dim()) for axis in found] if found else list(range(tensor.dim()))


def _leading(ledger: Ledger, shape: Sequence[int]) -> list[tuple[object, int]]:
    """For each axis of rows, whose they are and how many entries lie before it."""
    found = [(ledger.of_size(size), math.prod(shape[:axis])) for axis, size in enumerate(shape)]
    return [entry for entry in found if entry[0] is not None]


def _is_a_sound_slice(ledger: Ledger, given: Named, result: Tensor) -> bool:
    before, after = given["self"].shape[given["dim"]], result.shape[given["dim"]]
    is_from_the_start = given["start"] in (None, 0) and given["step"] == 1
    end = given["end"] or 0
    if abs(end) < 2**62 and ledger.of_size(abs(end)):  # As in table[:n].
        return (
            is_from_the_start and after == end and (after == before or not ledger.of_size(before))
        )
    # A fixed end beyond the capacity is beyond every count too.
    return not ledger.of_size(before) or (is_from_the_start and after == before)


def _keeps_rows_apart(ledger: Ledger, name: str, given: Named, result: Any) -> bool:
    first = next((value for value in given.values() if isinstance(value, Tensor)), None)
    if name in BY_ELEMENT or _is_pointwise(name):
        return True
    if name == "arange":  # The true rows come first, and so get the numbers that they should.
        return (given.get("start", 0), given.get("step", 1)) == (0, 1)
    if name == "slice":
        return _is_a_sound_slice(ledger, given, result)
    if name in ALONG_AXES:
        tensors: Any = given["tensors"] if name == "cat" else [first]
        return not any(set(ledger.row_axes(t)) & set(axes_named(given, t)) for t in tensors)
    if first is None:
        return False
    rows = ledger.row_axes(first)
    if name in _RESHAPING:
        return _leading(ledger, first.shape) == _leading(ledger, result.shape)
    if name in _PRODUCTS:
        left = given[_PRODUCTS[name]]
        return left.dim() - 1 not in ledger.row_axes(left)
    if name in _LOOKUPS:
        return not ledger.row_axes(given[_LOOKUPS[name]])
    if name in ("_cdist_forward", "_euclidean_dist"):
        return not any(ledger.of_size(given[key].shape[-1]) for key in ("x1", "x2"))
    if name == "repeat":
        sizes = [1] * (len(given["repeats"]) - first.dim()) + list(first.shape)
        pairs = zip(sizes, given["repeats"], strict=True)
        return all(1 in pair or not ledger.of_size(math.prod(pair)) for pair in pairs)
    if name == "constant_pad_nd":
        padded = {first.dim() - 1 - at // 2 for at, more in enumerate(given["pad"]) if more}
        return not padded & set(rows)
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return all(axis < first.dim() - len(given["normalized_shape"]) for axis in rows)
    if "batch_norm" in name:  # With running statistics, or it has been refused already.
        return 1 not in rows
    if name == "convolution":
        is_pointwise = math.prod([*given["weight"].shape[2:], *given["stride"]]) == 1
        return rows == [0] or (is_pointwise and not any(given["padding"]) and 1 not in rows)
    return name == "native_group_norm" and rows == [0]


def _ends(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (
        (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )


def _sorted(ledger: Ledger, given: Named) -> Any:
    """Of integers. The spare rows get the last value, and so stay last in a stable sort."""
    values, descends = given["self"], given["descending"]
    low, high = _ends(values.dtype)
    last = ledger.filled(values, low if descends else high, axes_named(given, values))
    return tuple(last.sort(stable=True, dim=given["dim"], descending=descends))


def _reduced(ledger: Ledger, op: Any, name: str, given: Named) -> Any:
    """A sum, a mean or an extreme over the true rows, with the spare ones made neutral."""
    values = given["self"]
    axes = axes_named(given, values)
    rest = {key: value for key, value in given.items() if key != "self"}
    if name in ("any", "all"):
        return op(ledger.filled(values, name == "all", axes), **rest)
    if name == "aminmax":
        ends = torch.ops.aten.amin.default, torch.ops.aten.amax.default
        given = given | {"dim": axes}
        return tuple(_reduced(ledger, end, end._opname, given) for end in ends)
    if name in ("sum", "mean"):
        options = {"keepdim": given.get("keepdim", False), "dtype": given.get("dtype")}
        if name == "sum":
            return ledger.filled(values, 0, axes).sum(axes, **options)
        dtype = options["dtype"] or values.dtype
        options["dtype"] = torch.promote_types(dtype, torch.float32)
        count = math.prod(ledger.length(values.shape[axis]) for axis in axes)
        return (ledger.filled(values, 0, axes).sum(axes, **options) / count).to(dtype)
    for axis in axes:  # torch refuses the extreme of nothing.
        if rows := ledger.of_size(values.shape[axis]):
            ledger.expect_count(rows, bool)
    low, high = _ends(values.dtype)
    neutral = ledger.filled(values, low if "max" in name else high, axes)
    return op(neutral, **rest)


def _is_in(ledger: Ledger, given: Named) -> Tensor:
    """torch's own may sort the rows, and wait for the GPU to count the distinct ones."""
    elements, members = given.get("elements"), given.get("test_elements")
    if members is None:
        found: Tensor = given["elements"] == given["test_element"]
    elif elements is None or ledger.row_axes(members):
        raise Refusal("isin across the rows")
    elif members.numel() > _MOST_MEMBERS:
        raise Refusal(f"isin with more than {_MOST_MEMBERS} values", "Index a table of flags.")
    else:
        found = (elements[..., None] == members.flatten()).any(-1)
    return ~found if given["invert"] else found


def _refuse_a_count_as_a_number(ledger: Ledger, name: str, given: Named) -> None:
    for key, value in given.items():
        if key in _SIZES or (key == "end" and name in ("arange", "slice")):
            continue
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, int) and abs(number) < 2**62 and ledger.of_size(abs(number)):
                raise Refusal(f"a number of rows, which only the GPU knows, in {name}")


def run(ledger: Ledger, op: Any, name: str, given: Named, args: Any, kwargs: Any) -> Any:
    """For an operator with rows among its arguments or its results."""
    _refuse_a_count_as_a_number(ledger, name, given)
    values: Any = given.get("self")
    rows = ledger.row_axes(values) if isinstance(values, Tensor) else []
    is_along_rows = name in ALONG_AXES and rows and set(rows) & set(axes_named(given, values))
    is_reduction = name in _REDUCTIONS and "other" not in given
    if is_along_rows and is_reduction and not op._schema.is_mutable:
        return _reduced(ledger, op, name, given)
    if (
        is_along_rows
        and name == "sort"
        and not (op._schema.is_mutable or values.is_floating_point())
    ):
        return _sorted(ledger, given)
    if name == "isin" and not op._schema.is_mutable:
        return _is_in(ledger, given)
    if name in _SAMPLERS and ledger.row_axes(args[0]) in ([], [0]):
        return op(args[0], ledger.filled(args[1], 0), *args[2:], **kwargs)
    result = op(*args, **kwargs)
    if name == "squeeze":  # A single row would lose its axis.
        for axis in set(rows) & set(axes_named(given, values)):
            if found := ledger.of_size(values.shape[axis]):
                ledger.expect_count(found, lambda count: count != 1)
        return result
    if _keeps_rows_apart(ledger, name, given, result):
        return result
    advice = (
        "A graph has spare rows, which this would see. Sums, means and extremes over the rows "
        "work, as does gridkit's global pooling. Move anything else out of the function."
    )
    raise Refusal(f"{name} across the rows", advice)
