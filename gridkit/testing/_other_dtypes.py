"""An operator in another dtype, against itself in the example's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gridkit.base.difference import Difference
from gridkit.testing import _rounding, _runs
from gridkit.testing._rounding import Allowance
from gridkit.testing._subject import Run, Skip, Subject, Unsupported, with_values


def _both_runs(subject: Subject, dtype: torch.dtype) -> tuple[Run, Run]:
    """On values that both dtypes hold exactly."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).to(x.dtype) if x.is_floating_point() else x

    op, inputs = with_values(subject.op, subject.inputs, rounded)
    try:
        found = subject.attempt(op, inputs=inputs, dtype=dtype)
    except Unsupported:  # Perhaps only by the backward pass.
        found = subject.attempt(op, inputs=inputs, dtype=dtype, context=torch.no_grad)
    return found, subject.attempt(op, inputs=inputs)


def _squares_fit_float16(tensors: list[Tensor]) -> bool:
    floats = [x.to_dense() for x in tensors if x.is_floating_point()]
    return all(size == 0 or 2**-7 < size < 2**8 for size in map(_rounding.largest, floats))


def _is_mostly_far_off(found: Tensor, expected: Tensor) -> bool:
    """Leaving out what an overflow or an underflow on the way would explain."""
    ours, theirs = found.double(), expected.double()
    counted = ours.isfinite() & (ours != 0) & (theirs.abs() > 1e-4) & (theirs.abs() < 6e4)
    far = (ours - theirs).abs() > 0.5 * theirs.abs() + 0.05 * _rounding.largest(expected)
    return bool(counted.sum() >= 4 and far[counted].double().mean() > 0.4)


def _is_concentrated(gradient: Tensor) -> bool:
    """As when nearly all inputs saturate. The rest is a tail, which each dtype cuts elsewhere."""
    sizes = _rounding.sizes(gradient)
    return bool(sizes.any() and (sizes > 1e-3 * sizes.max()).double().mean() < 0.2)


def _cancels_to_zero(name: str, found: Run, expected: Run, dtype: torch.dtype) -> bool:
    """If the more precise run holds only noise, the other holds more of it, and perhaps a bias."""
    run = found if torch.finfo(dtype).eps < torch.finfo(expected[name].dtype).eps else expected
    precision = _rounding.least_precise(run[name])
    has_noise = bool(run.noise.of_rounding(name, precision).any())
    return has_noise and run.noise.is_all_there_is(name, precision)


def _choose_alike(found: Run, expected: Run) -> None:
    """After another choice, such as of the largest element, the other results differ too."""
    for name, wanted in expected.items():
        ours = found.get(name, wanted)
        is_rounded = wanted.is_floating_point() or wanted.is_complex()
        if ours.shape != wanted.shape or not (is_rounded or torch.equal(ours, wanted)):
            raise Skip(f"{name} counts or chooses otherwise in this dtype, as rounding may make it")


def differences(
    subject: Subject, dtype: torch.dtype, only_gross: bool = False
) -> Iterator[Difference]:
    if subject.random:
        raise Skip("random numbers differ between such runs")
    found, expected = _both_runs(subject, dtype)
    _choose_alike(found, expected)
    of_example = [*subject.tensors, *expected.values()]
    precision = _rounding.least_precise(*of_example, *found.values(), torch.empty(0, dtype=dtype))
    # The user's tolerance is meant for the example's dtype, and so only counts if it is wider.
    tolerance = max(subject.tolerance or 0, _rounding.TOLERANCE[precision])
    in_range = precision != "float16" or _squares_fit_float16(of_example)
    # The noise that matters is that of the less precise run.
    noise = found.noise if dtype == getattr(torch, precision) else expected.noise
    for name, wanted in expected.items():
        if name not in found or not wanted.is_floating_point():
            continue
        if _runs.is_gradient(name) and _is_concentrated(wanted):
            continue
        if (in_range and not only_gross) or _is_mostly_far_off(found[name], wanted):
            allowance = Allowance(precision, tolerance)
            difference = _rounding.difference(name, found[name], wanted, allowance, noise)
            if difference.ok or not _cancels_to_zero(name, found, expected, dtype):
                yield difference
