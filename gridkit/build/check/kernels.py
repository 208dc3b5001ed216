"""Runs every kernel of a binary, in every dtype, against known values and the portable CPU one."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

from gridkit.base.difference import Difference
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build import loader
from gridkit.build.check import calls, grid_calls, norm_calls, row_calls, site_calls, sparse_calls
from gridkit.build.check.checks import FLOATS, Check, Step
from gridkit.build.check.compare import compare
from gridkit.errors import CudaError

# Each public function of these modules is the case for the kernel of its name.
CASES: dict[str, calls.Case] = {
    name: function
    for module in (grid_calls, norm_calls, row_calls, site_calls, sparse_calls)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}


def _differences(binary: ModuleType, index: int, kernel: str, dtype: str) -> Iterator[Difference]:
    on_cpu = functools.partial(calls.run, loader.load("portable"), 0)
    for call in CASES[kernel](calls.Bench(dtype, np.random.default_rng(0), on_cpu)):
        outputs = [arg for arg in call.values() if isinstance(arg, calls.Out | calls.InOut)]
        if all(out.known is not None for out in outputs):
            expected = [np.asarray(out.known) for out in outputs]
        else:
            expected = on_cpu(kernel, call)
        for number, found in enumerate(calls.run(binary, index, kernel, call)):
            yield compare(f"output {number} at ", found, expected[number], outputs[number].dtype)


def check_binary(
    binary: ModuleType, index: int, device: str, announce: Callable[[str], object] = str
) -> list[Check]:
    """Stops at the first CUDA error, after which a GPU's answers mean nothing."""
    if missing := [kernel for kernel in binary.KERNELS if kernel not in CASES]:
        message = f"there is no self-test case for {', '.join(missing)}."
        fix = "Add one to gridkit/build/check, as docs/kernels.md describes."
        raise FindingError(Finding.error(Code.WRONG_RESULT, "gridkit", message, fix))
    checks = []
    for kernel in binary.KERNELS:
        for dtype in FLOATS:
            step = Step(kernel, dtype, device, binary.BACKEND)
            announce(str(step))
            try:
                checks.append(step.compared(_differences(binary, index, kernel, dtype)))
            except CudaError as error:
                return [*checks, step.raised(error)]
    return checks
