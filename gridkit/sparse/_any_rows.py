"""Batch normalisation for a number of rows that a traced graph knows only when it runs.

torch's own asks whether there are 0 rows or 1, which stops torch.compile and torch.export. Models
call it on their features themselves, so it is given this formula in the one case where it would
raise. Eager calls, and traces of any other size, run as they always do.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gridkit.native import memory
from gridkit.sparse._ops import sites
from gridkit.sparse._ops.segments import repeat_row

_OPERATOR = torch.ops.aten.batch_norm.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_verify_batch_size = nn.functional._verify_batch_size  # type: ignore[attr-defined]


def update(
    running: tuple[Tensor, Tensor], mean: Tensor, variance: Tensor, rows: Tensor, momentum: Any
) -> None:
    share = momentum * rows.clamp(max=1)
    unbiased = variance * rows / (rows - 1).clamp(min=1)
    for kept, seen in zip(running, (mean, unbiased), strict=True):
        kept.copy_(kept + share * (seen.detach() - kept))


def _mean(values: Tensor, rows: Tensor) -> Tensor:
    """On the CPU, Inductor would add thousands of rows into one float32 sum."""
    total = values.sum(0, dtype=torch.float64 if values.is_cpu else None)
    return (total / rows.clamp(min=1)).to(values.dtype)


def _repeated(row: Tensor, like: Tensor) -> Tensor:
    """The same goes for the gradient of a broadcast."""
    return repeat_row(row, like) if like.is_cpu else row


def normalised(
    features: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    from_batch: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    """With the arguments of torch.batch_norm."""
    values = features.to(memory.wide(features.dtype))
    running = None if mean is None or variance is None else (mean, variance)
    if from_batch or mean is None or variance is None:
        rows = torch.ops.gridkit.sparse_rows_for_statistics(values.detach(), running is not None)
        mean = _mean(values, rows)
        variance = _mean((values - _repeated(mean, values)).square(), rows)
        if running is not None:
            update(running, mean, variance, rows, momentum)
    scale = (variance.to(values.dtype) + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    out = (values - _repeated(mean, values)) * _repeated(scale, values)
    return (out if bias is None else out + _repeated(bias, out)).to(features.dtype)


def _has_unknown_rows(shape: Any) -> bool:
    return len(shape) == 2 and isinstance(shape[0], torch.SymInt) and not shape[0].node.has_hint()


def _batch_norm(features: Tensor, *rest: Any) -> Any:
    if _has_unknown_rows(features.shape):
        return normalised(features, *rest[:-1])  # The last one allows cuDNN.
    return _OPERATOR._op_dk(_COMPOSITE, features, *rest)


def _verify_known_size(size: list[int]) -> None:
    """`normalised` refuses a single row as the graph runs."""
    # TorchScript skips only a block with no other condition.
    if not torch._jit_internal.is_scripting():  # noqa: SIM102
        if _has_unknown_rows(size):
            return
    _verify_batch_size(size)


def _teach_torch() -> None:
    if _COMPOSITE not in _OPERATOR.py_kernels:  # Only tracing consults these.
        _OPERATOR.py_impl(_COMPOSITE)(_batch_norm)
        nn.functional._verify_batch_size = _verify_known_size  # type: ignore[attr-defined]


sites.BEFORE_AN_UNKNOWN_SIZE.append(_teach_torch)
