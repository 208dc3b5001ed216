"""Judges a gradient along one direction, by finite differences that know their own error.

No one step suits every operator: a short one drowns in rounding, and a long one meets curvature and
kinks. So steps of many lengths are tried, and each is trusted as far as its five points agree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gridkit.testing._rounding import largest, sizes, widened

Function = Callable[[Tensor], Tensor]  # To a vector of float64 on the CPU.

TOLERANCE = 1e-3
_MARGIN = 4  # Over a step's own estimate of its error.
_RESOLVED = 0.3  # A step whose error is a larger part of its slope says nothing.
# As fractions of the input's values: the step that usually suffices, and the shortest.
_STEPS = {torch.float64: (2.0**-18, 2.0**-34), torch.float32: (2.0**-10, 2.0**-20)}


@dataclass(frozen=True)
class Problem:
    function: Function
    start: Tensor
    at_start: Tensor
    rounding: Tensor  # Of each element of `at_start`.
    weights: Tensor  # The backward pass was given these,
    gradient: Tensor  # and returned this.


@dataclass(frozen=True)
class Slope:
    step: float
    backward: float
    finite: float
    size: float  # What `finite` would be if its terms did not cancel by chance.
    error: float  # Of `finite`, as far as the points show it.
    rounding: float  # The least error that the results' dtype leaves.
    slack: float  # What a sound backward pass may be off by.

    @property
    def doubt(self) -> float:
        return _MARGIN * (self.error + self.rounding)

    @property
    def gap(self) -> float:
        return abs(self.backward - self.finite)

    @property
    def is_resolved(self) -> bool:
        return self.doubt < _RESOLVED * self.size

    @property
    def disagrees(self) -> bool:
        return not self.gap <= self.doubt + self.slack


def _slope(problem: Problem, direction: Tensor, step: float) -> Slope:
    start = problem.start
    move = (start + (direction * step).to(start)) - start  # As the input's dtype rounds it.
    move = move.nan_to_num(0, 0, 0)
    far_back, back, ahead, far_ahead = (
        (problem.function(start + n * move) - problem.at_start) * problem.weights / step
        for n in (-2, -1, 1, 2)
    )
    counted = problem.weights != 0
    near, far = ((ahead - back) / 2)[counted], ((far_ahead - far_back) / 4)[counted]
    # Zero for a parabola. At a kink, where central differences agree and mean nothing, it is not.
    bend = ((far_ahead + far_back) / 4 - (ahead + back))[counted]
    velocity = widened(move) / step
    terms = (problem.gradient * velocity)[velocity != 0]
    usual_term = float(sizes(problem.gradient).mean() * velocity.norm())
    return Slope(
        step=step,
        backward=float(terms.sum()),
        finite=float(near.sum()),
        size=float(near.norm()),
        error=float((near - far).norm() + bend.norm()),
        rounding=float((problem.rounding * problem.weights).norm()) / (2 * step),
        slack=TOLERANCE * max(usual_term, float(sizes(terms).norm()), abs(float(near.sum()))),
    )


def _steps(problem: Problem, direction: Tensor) -> list[float]:
    """The likeliest first. Tiny inputs may have to move by more than their own size."""
    usual, step = _STEPS[problem.start.dtype]
    longest = 2.0**-4 / min(1.0, largest(direction))
    steps: list[float] = []
    while step <= longest and len(steps) < 32:
        steps.append(step)
        step *= 4
    return sorted(steps, key=lambda step: max(step / usual, usual / step))


def _slopes(problem: Problem, direction: Tensor) -> Iterator[Slope]:
    for step in _steps(problem, direction):
        try:
            slope = _slope(problem, direction, step)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            continue  # The step left the operator's domain.
        if slope.doubt < torch.inf:
            yield slope


def _trusted(slopes: list[Slope]) -> list[Slope]:
    """From the shortest step on, until a longer one passes over what the shorter ones see."""
    trusted: list[Slope] = []
    for slope in filter(lambda slope: slope.is_resolved, slopes):
        if trusted:
            last = trusted[-1]
            # Each step's rounded move differs a little, so their misses are compared.
            apart = abs((slope.finite - slope.backward) - (last.finite - last.backward))
            if apart > slope.doubt + last.doubt + slope.slack:
                if len(trusted) > 1:
                    break
                trusted.clear()  # A single step can look exact by luck.
        trusted.append(slope)
    return trusted


def _is_staircase(problem: Problem, direction: Tensor, step: float) -> bool:
    """Such as rounding to three decimals: its gradient is zero, but a long step finds a slope."""
    short, long = (
        (
            problem.function(problem.start + (direction * length).to(problem.start))
            - problem.at_start
        )
        for length in (step / 2**11, step)
    )
    # Were these smooth, the short step would move them too, even in float32.
    moved = long.abs() > 2**-10 * problem.at_start.abs()
    return bool((short[moved] == 0).double().mean() > 0.5)


def best_slope(problem: Problem, direction: Tensor) -> Slope | None:
    """The one to judge by. None if no step can tell a right gradient from a wrong one."""
    slopes = []
    for slope in _slopes(problem, direction):
        if slope.is_resolved and slope.gap <= slope.slack:
            return slope
        slopes.append(slope)
    slopes.sort(key=lambda slope: slope.step)
    trusted = _trusted(slopes)
    if not trusted:
        return _flat(slopes)
    if not problem.gradient.any() and _is_staircase(problem, direction, trusted[0].step):
        return None
    best = sorted(trusted, key=lambda slope: slope.doubt)[:2]
    # Again, one step alone does not convict if there are others.
    return next((slope for slope in best if not slope.disagrees), best[0])


def _flat(slopes: list[Slope]) -> Slope | None:
    """No step finds a slope. That convicts a backward pass that sees one which none could miss."""
    flat = [slope for slope in slopes if slope.size <= _MARGIN * slope.rounding]
    if flat and flat[-1].disagrees and flat[-1].gap > 2 * max(slope.size for slope in flat):
        return flat[-1]
    return None
