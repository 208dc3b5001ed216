"""What is defined in the results of torch's operators that may rightly answer in several ways.

Each rule takes the arguments by name and the results, and returns what every right answer shares.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]
Rule = Callable[[Arguments, list[Tensor]], list[Tensor]]


def _first(count: int) -> Rule:
    return lambda arguments, results: results[:count]


def _picked(source: Tensor, dim: int, indices: Tensor) -> Tensor:
    """An index that is out of range is kept as it is, so that it shows."""
    valid = (indices >= 0) & (indices < source.shape[dim])
    values = source.gather(dim, torch.where(valid, indices, 0))
    return torch.where(valid, values, indices.to(values.dtype))


def _values_and_indices(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    """Of equal values any may be chosen, so indices are compared by what they point at."""
    source, dim = arguments["self"], arguments.get("dim", -1)
    if len(results) < 2 or source.dim() == 0 or source.numel() == 0:
        return results
    values, indices = results
    if indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    picked = _picked(source, dim, indices)
    if not arguments.get("sorted", True):
        values, picked = values.sort(dim).values, picked.sort(dim).values
    # No index may stand twice for two equal values.
    repeats = (indices.sort(dim).values.diff(dim=dim) == 0).sum(dim)
    return [values, picked, repeats]


def _running_extreme(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    return _values_and_indices(arguments, results)[:2]


def _pooled(axes: int) -> Rule:
    def rule(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
        if len(results) < 2 or arguments["self"].numel() == 0:
            return results
        values, indices = results
        return [values, _picked(arguments["self"].flatten(-axes), -1, indices.flatten(-axes))]

    return rule


def _svd(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    u, values, vh = results
    if not arguments["compute_uv"]:
        return [values]
    rank = values.shape[-1]
    return [values, (u[..., :rank] * values[..., None, :]) @ vh[..., :rank, :]]


def _eigh(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    values, vectors = results
    if not arguments["compute_v"]:
        return [values]
    return [values, (vectors * values[..., None, :]) @ vectors.mH]


def _eig(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    """The eigenvalues come in any order."""
    return [results[0].real.sort().values, results[0].imag.sort().values]


def _qr(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    q, r = results
    return [r.mH @ r if arguments["mode"] == "r" else q @ r]


def _lu(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    permutation, lower, upper = results
    return [permutation @ lower @ upper if arguments["pivot"] else lower @ upper]


def _lu_factor(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    return _lu({"pivot": True}, list(torch.lu_unpack(results[0], results[1])))


def _unless_failed(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    """The last result is LAPACK's status for each matrix. After a failure the first is garbage."""
    result, failed = results[0], results[-1] != 0
    return [failed] if failed.any() else [result, failed]


def _written_once(counts: Callable[[Arguments, Tensor], Tensor]) -> Rule:
    """Of several writes to one element, any may win. `counts` adds them up on zeros."""

    def rule(arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
        if arguments.get("accumulate") or arguments.get("reduce"):
            return results
        (result,) = results
        zeros = torch.zeros(result.shape, device="cpu")
        return [torch.where(counts(arguments, zeros) > 1, result.new_zeros(()), result)]

    return rule


def _index_put(arguments: Arguments, zeros: Tensor) -> Tensor:
    return torch.ops.aten.index_put(zeros, arguments["indices"], zeros.new_ones(()), True)  # type: ignore[no-any-return]


def _scatter(arguments: Arguments, zeros: Tensor) -> Tensor:
    index = arguments["index"]
    return zeros.scatter_add(arguments["dim"], index, zeros.new_ones(index.shape))


def _index_copy(arguments: Arguments, zeros: Tensor) -> Tensor:
    ones = zeros.new_ones(arguments["source"].shape)
    return zeros.index_add(arguments["dim"], arguments["index"], ones)


def _put(arguments: Arguments, zeros: Tensor) -> Tensor:
    index = arguments["index"]
    return zeros.put(index, zeros.new_ones(index.shape), accumulate=True)


def _unpool(arguments: Arguments, zeros: Tensor) -> Tensor:
    axes = len(arguments["output_size"])
    flat = {"dim": -1, "index": arguments["indices"].flatten(-axes)}
    return _scatter(flat, zeros.flatten(-axes)).view(zeros.shape)


_RULES: dict[str, Rule] = {
    "sort|topk|kthvalue|mode|(nan)?median|max|min": _values_and_indices,
    "cumm(ax|in)": _running_extreme,
    "(adaptive_|fractional_)?max_pool2d(_with_indices)?": _pooled(2),
    "(adaptive_|fractional_)?max_pool3d(_with_indices)?": _pooled(3),
    "_?index_put(_impl)?_?": _written_once(_index_put),
    "scatter_?": _written_once(_scatter),
    "index_copy_?": _written_once(_index_copy),
    "put_?": _written_once(_put),
    "max_unpool[23]d": _written_once(_unpool),
    # Factors are defined up to signs, order or pivots, and their product is the matrix.
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "linalg_eig|_?linalg_eigvals": _eig,
    "linalg_qr": _qr,
    "linalg_lu": _lu,
    "linalg_lu_factor_ex": _lu_factor,
    "_linalg_solve_ex|linalg_(inv|cholesky)_ex": _unless_failed,
    # The rest is kept for the backward pass, in a form that depends on the layout or the device.
    "_linalg_det|log_sigmoid_forward|_embedding_bag(_forward_only)?|_ctc_loss": _first(1),
    "_linalg_slogdet": _first(2),
    "mkldnn_rnn_layer": _first(3),
}
# The CPU keeps other statistics for the backward pass than a GPU does.
_RULES_ACROSS_DEVICES: dict[str, Rule] = {
    ".*(batch_norm|attention|rnn)(?!.*backward).*": _first(1),
}


def rule_for(name: str, across_devices: bool) -> Rule | None:
    rules = _RULES | _RULES_ACROSS_DEVICES if across_devices else _RULES
    matching = (rule for names, rule in rules.items() if re.fullmatch(f"aten::({names})", name))
    return next(matching, None)
