"""An operator under test, and the trials that a check makes of it."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.testing import _runs
from gridkit.testing._layouts import Layout, contiguous
from gridkit.testing._runs import ROUNDING, Results
from gridkit.toolchain.difference import Difference

# Errors that no operator raises on purpose.
_CRASH = re.compile(
    r"CUDA error|INTERNAL ASSERT|illegal memory|invalid configuration|device-side assert"
    r"|CUBLAS_STATUS|modified by an inplace|can't allocate memory",
    re.IGNORECASE,
)


class Skip(Exception):
    """A trial cannot be made here."""


class Unsupported(Exception):
    """The operator said clearly that it does not take such input."""


def is_refusal(error: Exception) -> bool:
    deliberate = isinstance(
        error, RuntimeError | TypeError | ValueError | AssertionError | IndexError
    )
    return deliberate and bool(str(error)) and not _CRASH.search(str(error))


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    first = lines[0][:300] if lines else ""
    return f"{type(error).__name__}: {first}"


@dataclass(frozen=True)
class Trial:
    case: str
    differences: Callable[[], Iterator[Difference]]
    looks_for_writes: bool = False  # To the inputs. Such a trial runs before the others.


def wrong(what: str) -> Difference:
    return Difference(torch.inf, 0, what)


def _writable(x: Tensor) -> Tensor:
    """The same values and strides, in a tensor that is no leaf of autograd."""
    if not x.requires_grad:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


@dataclass
class Subject:
    op: Callable[..., Any]
    inputs: Sequence[Any]
    reference: Callable[..., Any] | None = None
    mutates: tuple[int, ...] = ()
    output_dtype: torch.dtype | None = None
    random: bool = False
    tolerance: float | None = None
    gpu: torch.device | None = None
    strict: bool = False  # For gridkit's own kernels: fewer trials, and no refusals.

    @property
    def tensors(self) -> list[Tensor]:
        return _runs.tensors_in(self.inputs)

    @property
    def device(self) -> torch.device:
        return next((x.device for x in self.tensors if x.is_cuda), torch.device("cpu"))

    @property
    def tolerance_in(self) -> float:
        """A result is no more precise than the inputs."""
        return _runs.rounding_of(*self.tensors)

    def detached_inputs(self) -> list[Any]:
        return list(pytree.tree_map_only(Tensor, Tensor.detach, list(self.inputs)))

    def protected(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Autograd forbids writing to a leaf, so an operator that may write gets a result."""

        def call(*args: Any) -> Any:
            given = list(args)
            for n in self.mutates:
                given[n] = pytree.tree_map_only(Tensor, _writable, args[n])
            returned = function(*given)
            return [given[n] for n in self.mutates] if returned is None else returned

        return call if self.mutates else function

    def evaluate(
        self,
        op: Callable[..., Any] | None = None,
        *,
        device: torch.device | None = None,
        layout: Layout = contiguous,
        gradient: Layout = contiguous,
        dtype: torch.dtype | None = None,
        inputs: Sequence[Any] | None = None,
        seeded: bool = True,
    ) -> Results:
        function, args = _runs.prepare(
            self.op if op is None else op,
            self.inputs if inputs is None else inputs,
            device,
            layout,
            dtype,
        )
        gpus = {x.device.index for x in _runs.tensors_in(args) if x.is_cuda}
        # The generators are put back, so every run draws the same numbers.
        with torch.random.fork_rng(gpus, enabled=seeded):
            return _runs.run(self.protected(function), args, gradient)

    def attempt(self, op: Callable[..., Any] | None = None, **options: Any) -> Results:
        """As `evaluate`, for input that the operator may refuse."""
        try:
            return self.evaluate(op, **options)
        except Exception as error:
            if is_refusal(error) and not self.strict:
                raise Unsupported(first_line(error)) from error
            raise

    @functools.cached_property
    def baseline(self) -> Results:
        return self.evaluate()

    def compare(
        self, found: Results, expected: Results, at_least: float = 0
    ) -> Iterator[Difference]:
        for name, wanted in expected.items():
            if name not in found:
                # A missing gradient is for the gradient check to judge.
                if not _runs.is_gradient(name):
                    yield wrong(f"{name} is missing")
                continue
            tolerance = self.tolerance
            if tolerance is None:
                of_results = _runs.rounding_of(found[name], wanted)
                tolerance = max(of_results, self.tolerance_in, ROUNDING["float64"])
            tolerance = max(tolerance, at_least)
            # Where a trial's values cancel to nothing, the example's own give the scale.
            scale = _runs.largest(self.baseline[name]) if name in self.baseline else 0
            if _runs.is_gradient(name) and scale < tolerance:
                scale = max(scale, 1e-2)
            yield _runs.beyond_rounding(name, found[name], wanted, tolerance, scale)
