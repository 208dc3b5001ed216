"""Tells rounding from a wrong value, whatever the units of the inputs and the result.

An error is judged against the element's own size, or the typical one of its result. That is too
strict where terms cancel or the problem is ill-conditioned, so before an element is called wrong,
the expected result is computed again from slightly different inputs, to measure its noise.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gridkit.base.difference import Difference
from gridkit.testing._runs import Results, as_array, dtype_name, is_gradient

Nudge = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Precision:
    tolerance: float  # For an algorithm that is not known, and may change with layout or device.
    last_places: float  # A few units in the last place.
    underflow: float  # Below this it has no digits left, or a GPU may flush it to zero.


PRECISIONS = {
    "float64": Precision(1e-8, 2**-44, 2**-1022),
    "float32": Precision(2e-4, 2**-19, 2**-126),
    "tf32": Precision(2e-2, 2**-8, 2**-126),
    "float16": Precision(2e-2, 2**-8, 2**-24),
    "bfloat16": Precision(1e-1, 2**-6, 2**-126),
}
TOLERANCE = {name: precision.tolerance for name, precision in PRECISIONS.items()}
_LARGE_NUDGE = 0.25
_RERUNS = 6
_MARGIN = 4  # Over the largest noise that those few runs show.


def least_precise(*tensors: Tensor) -> str:
    names = [name for name in map(dtype_name, tensors) if name in TOLERANCE]
    return max(names, key=TOLERANCE.__getitem__, default="float64")


def widened(tensor: Tensor) -> Tensor:
    """On the CPU, as float64, complex128 or int64."""
    values = torch.from_numpy(as_array(tensor))
    return torch.complex(*values.unbind(-1)) if tensor.is_complex() else values


def sizes(tensor: Tensor) -> Tensor:
    return widened(tensor).abs().double().nan_to_num(0, 0, 0)


def largest(tensor: Tensor) -> float:
    return float(sizes(tensor).max()) if tensor.numel() else 0.0


def typical(tensor: Tensor) -> float:
    """The median of what is not zero, which neither padding nor a few huge values move."""
    values = sizes(tensor)
    return float(values[values > 0].median()) if values.any() else 0.0


def nudged(tensor: Tensor, size: float, seed: int) -> Tensor:
    """Each value shrunk by up to the fraction `size`, so that it stays valid for most operators.

    Equal values stay equal, which keeps ties and symmetry. Whole numbers may be labels, and stay.
    """
    if tensor.layout != torch.strided or dtype_name(tensor) not in TOLERANCE:
        return tensor
    values = widened(tensor)
    key = values.abs() if values.is_complex() else values
    if torch.equal(key, key.round()):
        return tensor
    mantissa, exponent = torch.frexp(key.nan_to_num(0, 0, 0))
    scattered = (mantissa * (98765.4321 + 1234.567 * seed) + exponent * 0.37) % 1
    return (values * (1 - size * scattered)).to(tensor)


def distance(found: Tensor, expected: Tensor) -> Tensor:
    """For each element. NaN agrees with NaN, and whole numbers agree or are infinitely far."""
    ours, theirs = widened(found), widened(expected)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if ours.dtype == theirs.dtype == torch.int64:
        return torch.where(same, 0.0, torch.inf).double()
    if found.is_floating_point() and expected.is_floating_point():
        # Rounding can take the largest number to infinity.
        limit = min(torch.finfo(found.dtype).max, torch.finfo(expected.dtype).max)
        ours, theirs = ours.clamp(-limit, limit), theirs.clamp(-limit, limit)
    return torch.where(same, 0.0, (ours - theirs).abs().nan_to_num(torch.inf, torch.inf))


class Noise:
    """How far `results` move when `again` computes them from nudged inputs. Measured on demand."""

    def __init__(self, results: Results, again: Callable[[Nudge], Results]) -> None:
        self._results, self._again = results, again
        self._spreads: dict[float, Results] = {}

    def after(self, change: Callable[[Results], Results]) -> "Noise":
        return Noise(change(self._results), lambda nudge: change(self._again(nudge)))

    def _spread(self, size: float) -> Results:
        if size in self._spreads:
            return self._spreads[size]
        spread = {name: torch.zeros_like(sizes(x)) for name, x in self._results.items()}
        for seed in range(_RERUNS):
            try:
                moved = self._again(functools.partial(nudged, size=size, seed=seed))
            except Exception:  # It may refuse the nudged values. Less noise is then allowed.
                continue
            for name, result in self._results.items():
                if name in moved and moved[name].shape == result.shape:
                    spread[name] = spread[name].maximum(distance(moved[name], result))
        self._spreads[size] = spread
        return spread

    def of_terms(self, name: str) -> Tensor:
        """About the size of the terms of each element, even if they cancel."""
        return self._spread(_LARGE_NUDGE)[name].nan_to_num(0, 0, 0)

    def of_rounding(self, name: str, precision: str) -> Tensor:
        """What a few units in the inputs' last place do to each element."""
        spread = self._spread(PRECISIONS[precision].last_places)[name]
        if not self._spread(0)[name].any():
            return spread
        # It moves on equal inputs too, which may be a race and must not excuse itself. The order of
        # atomic sums can only do what is small beside the largest result of the same kind.
        kin = [x for other, x in self._results.items() if is_gradient(other) == is_gradient(name)]
        return spread.clamp(max=PRECISIONS[precision].last_places * max(map(largest, kin)))

    def is_all_there_is(self, name: str, precision: str) -> bool:
        """The result is zero but for rounding, as the gradient of a bias before a batch norm."""
        noise = self.of_rounding(name, precision).nan_to_num(0, 0, 0)
        return bool(widened(self._results[name]).norm() <= 1.5 * noise.norm())


@dataclass(frozen=True)
class Allowance:
    """`tolerance` is the user's. It, and `coarse`, make errors relative to the largest value."""

    precision: str
    tolerance: float | None = None
    coarse: bool = False

    @property
    def relative(self) -> float:
        return TOLERANCE[self.precision] if self.tolerance is None else self.tolerance

    def by_size(self, expected: Tensor) -> Tensor:
        overall = self.coarse or self.tolerance is not None
        scale = sizes(expected).clamp(min=largest(expected) if overall else typical(expected))
        underflow = PRECISIONS[self.precision].underflow
        return (self.relative * scale).clamp(min=underflow if self.relative else 0)

    def with_noise(self, name: str, errors: Tensor, allowed: Tensor, noise: Noise) -> Tensor:
        smooth, terms = allowed, noise.of_terms(name)
        # The far tail of a curve is often only as precise as its peak.
        of_peak = PRECISIONS[self.precision].last_places * float(terms.max())
        allowed = allowed.maximum(self.relative * terms).clamp(min=of_peak)
        if (errors <= allowed).all():
            return allowed
        rounding = _MARGIN * noise.of_rounding(name, self.precision)
        finite = rounding.nan_to_num(0, 0, 0).flatten()
        usual = finite.kthvalue(1 + len(finite) * 3 // 4).values
        allowed = allowed.maximum(rounding).maximum(usual)
        # Rounding takes a few elements over a kink or a step, and each time different ones.
        jumps = finite[finite > _MARGIN * smooth.flatten()]
        are_few = (errors > allowed).double().mean() < 0.1
        return allowed.maximum(jumps.max()) if are_few and len(jumps) else allowed


EXACT = Allowance("float64", tolerance=0)


def difference(
    name: str, found: Tensor, expected: Tensor, allowance: Allowance, noise: Noise | None = None
) -> Difference:
    """The worst element, with its error in units of what it is allowed."""
    if found.shape != expected.shape:
        shapes = f"{list(found.shape)}, not {list(expected.shape)}"
        return Difference(torch.inf, 1, f"{name} has shape {shapes}")
    errors = distance(found, expected)
    if not errors.any():
        return Difference(0, 1)
    allowed = allowance.by_size(expected)
    is_rounded = expected.is_floating_point() or expected.is_complex()
    if noise and is_rounded and allowance.relative and (errors > allowed).any():
        allowed = allowance.with_noise(name, errors, allowed, noise)
    # 0 / 0 and inf / inf are both within what is allowed.
    excess = (errors / allowed).nan_to_num(0, torch.inf)
    at = tuple(int(i) for i in np.unravel_index(int(excess.argmax()), excess.shape))
    ours, theirs = widened(found)[at].item(), widened(expected)[at].item()
    words = f"{name} at {list(at)} is {ours:.7g}, expected {theirs:.7g}"
    return Difference(float(excess[at]), 1, words)
