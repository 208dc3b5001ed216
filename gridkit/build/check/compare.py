"""The measure of error that both self-tests and the test suite use."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridkit.base.difference import Difference

# Sums in another order differ by a few units of the accumulator, relative to the largest result.
_ACCUMULATION = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-5, "bfloat16": 2e-5}
# Two such sums can then round to neighbouring values of a 16-bit type.
TOLERANCES = _ACCUMULATION | {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_SPACING_AT_ZERO = {"float16": 2.0**-24}


def _float_errors(found: NDArray[Any], expected: NDArray[Any], dtype: str) -> NDArray[Any]:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    always_allowed = _ACCUMULATION[dtype] * largest + _SPACING_AT_ZERO.get(dtype, 0)
    floor = always_allowed / TOLERANCES[dtype]
    with np.errstate(all="ignore"):
        errors = np.abs(found - expected) / (np.abs(expected) + floor)
    errors = np.where(np.isnan(errors), np.inf, errors)
    return np.where(found == expected, 0.0, errors)  # Equal infinities agree.


def compare(name: str, found: NDArray[Any], expected: NDArray[Any], dtype: str) -> Difference:
    """Each element's error is relative to its own size plus a share of the largest.

    Integers must be equal. A NaN never passes: it is what a kernel that did not run leaves behind.
    """
    tolerance = TOLERANCES.get(dtype, 0.0)
    if found.shape != expected.shape:
        return Difference(
            math.inf, tolerance, f"{name} has shape {found.shape}, not {expected.shape}"
        )
    if found.size == 0:
        return Difference(0.0, tolerance)
    if dtype in TOLERANCES:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        errors = _float_errors(found, expected, dtype)
    else:
        errors = np.where(found == expected, 0.0, np.inf)
    at = np.unravel_index(errors.argmax(), errors.shape)
    worst = f"{name}{list(map(int, at))} is {found[at]:.9g}, expected {expected[at]:.9g}"
    if np.isnan(found).all():
        worst += ", and every element is NaN, as if the kernel had not run"
    return Difference(float(errors[at]), tolerance, worst)
