"""An operator under test, and the trials that a check makes of it."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base.difference import Difference
from gridkit.testing import _layouts, _rounding, _runs
from gridkit.testing._layouts import Layout, Layouts, contiguous
from gridkit.testing._rounding import Allowance, Noise, Nudge
from gridkit.testing._runs import Results

# Errors that no operator raises on purpose. An extension's AT_ASSERTM says "INTERNAL ASSERT" too,
# but names the extension's own file.
_CRASH = re.compile(
    r"CUDA error|illegal memory|invalid configuration|device-side assert|CUBLAS_STATUS"
    r"|modified by an inplace|can't allocate memory"
    r"|INTERNAL ASSERT FAILED at \S*(aten/src|torch/csrc)/",
    re.IGNORECASE,
)
_ASSERTM = re.compile(r'INTERNAL ASSERT FAILED at "?\S*?([^/"]+)"?(:\d+), please .*? PyTorch\.')

# A child process replaces this, so that its time limit is for one call of the operator.
before_each_call: Callable[[], None] = lambda: None  # noqa: E731


class Skip(Exception):
    """A trial cannot be made here."""


class Unsupported(Exception):
    """The operator said clearly that it does not take such input."""


def is_refusal(error: Exception) -> bool:
    if isinstance(error, AssertionError | NotImplementedError):
        return True
    deliberate = isinstance(error, RuntimeError | TypeError | ValueError | IndexError)
    return deliberate and bool(str(error)) and not _CRASH.search(str(error))


def first_line(error: BaseException) -> str:
    """For an error without words, such as a bare assert's, that is the line which raised it."""
    lines = str(error).strip().splitlines()
    lines += [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
    first = lines[0] if lines else ""
    if isinstance(error, Exception) and is_refusal(error):
        first = _ASSERTM.sub(r"is asserted at \1\2.", first)
    return f"{type(error).__name__}: {first[:300]}"


@dataclass(frozen=True)
class Trial:
    case: str
    differences: Callable[[], Iterator[Difference]]
    check: str = ""
    looks_for_writes: bool = False  # To the inputs. Such a trial runs before the others.
    # It gives CPU tensors to an operator that may be for CUDA alone, and may not say so.
    may_lack_the_path: bool = False
    shows: Callable[[], Any] = lambda: None  # What its verdict carries, unless it raises.
    about: Any = None  # Its verdict carries this too.


def wrong(what: str) -> Difference:
    return Difference(torch.inf, 0, what)


def _writable(x: Tensor) -> Tensor:
    """The same values and strides, in a tensor that is no leaf of autograd."""
    if not x.requires_grad:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def with_values(op: Callable[..., Any], inputs: Sequence[Any], change: Nudge) -> tuple[Any, Any]:
    """The operator and its inputs, with `change` applied to them and to a module's parameters."""
    if isinstance(op, torch.nn.Module):
        op = _runs.copy_of(op)
        for parameter in op.parameters():
            parameter.data = change(parameter.data)

    def changed(x: Tensor) -> Tensor:
        return change(x.detach()).detach().requires_grad_(x.requires_grad)

    return op, pytree.tree_map_only(Tensor, changed, list(inputs))


class Run(dict[str, Tensor]):
    """The results of a run, which can be repeated to measure their noise."""

    def __init__(self, results: Results, noise: Noise) -> None:
        super().__init__(results)
        self.noise = noise

    def after(self, change: Callable[[Results], Results]) -> "Run":
        return Run(change(self), self.noise.after(change))


def _both_are_noise(name: str, found: Run, expected: Run, precision: str) -> bool:
    if not expected[name].is_floating_point() or found[name].shape != expected[name].shape:
        return False
    return all(run.noise.is_all_there_is(name, precision) for run in (expected, found))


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

    def detached_inputs(self) -> list[Any]:
        return list(pytree.tree_map_only(Tensor, Tensor.detach, list(self.inputs)))

    def protected(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Autograd forbids writing to a leaf, so an operator that may write gets a result."""

        def call(*args: Any) -> Any:
            before_each_call()
            if not self.mutates:
                return function(*args)
            given = list(args)
            for n in self.mutates:
                given[n] = pytree.tree_map_only(Tensor, _writable, args[n])
            returned = function(*given)
            if returned is None:
                return [given[n] for n in self.mutates]
            written = {}
            for n in self.mutates:
                for k, x in enumerate(_runs.tensors_in(given[n])):
                    written[f"argument {n}.{k}" if k else f"argument {n}"] = x
            return _runs.Returned(returned, written)

        return call

    def evaluate(
        self,
        op: Callable[..., Any] | None = None,
        *,
        device: torch.device | None = None,
        layout: Layouts = contiguous,
        gradient: Layouts = contiguous,
        dtype: torch.dtype | None = None,
        inputs: Sequence[Any] | None = None,
        seeded: bool = True,
        context: Callable[[], Any] = contextlib.nullcontext,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Run:
        """The run is made inside `context()`."""
        given = self.op if op is None else op, self.inputs if inputs is None else inputs

        def run(op: Callable[..., Any], inputs: Sequence[Any], gradient: Layout) -> Results:
            function, args = _runs.prepare(op, inputs, device, _layouts.in_turn(layout), dtype)
            module = function if isinstance(function, torch.nn.Module) else None
            gpus = {x.device.index for x in _runs.tensors_in(args) if x.is_cuda}
            # The generators are put back, so every run draws the same numbers.
            with torch.random.fork_rng(gpus, enabled=seeded), context():
                return _runs.run(self.protected(function), args, gradient, module, meanwhile)

        def again(nudge: Nudge) -> Results:
            laid_out = _layouts.in_turn(gradient)
            return run(*with_values(*given, nudge), lambda seed: laid_out(nudge(seed)))

        results = run(*given, _layouts.in_turn(gradient))
        return Run(results, Noise(results, again))

    def attempt(self, op: Callable[..., Any] | None = None, **options: Any) -> Run:
        """As `evaluate`, for input that the operator may refuse."""
        with self.may_refuse():
            return self.evaluate(op, **options)

    def in_layout(self, layout: Layouts) -> Iterator[Difference]:
        """A backward pass that refuses a layout must not hide a forward pass that misreads it."""
        try:
            found = self.attempt(layout=layout)
        except Unsupported:
            forward = self.attempt(layout=layout, context=torch.no_grad)
            if misread := [each for each in self.compare(forward, self.baseline) if not each.ok]:
                return iter(misread)
            raise
        return self.compare(found, self.baseline)

    @contextlib.contextmanager
    def may_refuse(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_refusal(error) and not self.strict:
                raise Unsupported(first_line(error)) from error
            raise

    @functools.cached_property
    def baseline(self) -> Run:
        return self.evaluate()

    def compare(
        self, found: Run, expected: Run, precision: str | None = None
    ) -> Iterator[Difference]:
        """`precision` names a dtype that was computed in, if the tensors do not show it."""
        for name, wanted in expected.items():
            if name not in found:
                # A missing gradient is for the gradient check to judge.
                if not _runs.is_gradient(name):
                    yield wrong(f"{name} is missing")
                continue
            # A result is no more precise than the inputs, and a gradient than the results.
            results = [x for other, x in found.items() if other.startswith("result")]
            sources = [*self.tensors, *(results if _runs.is_gradient(name) else [])]
            shown = _rounding.least_precise(found[name], wanted, *sources)
            lowest = max(shown, precision or shown, key=_rounding.TOLERANCE.__getitem__)
            allowance = Allowance(lowest, self.tolerance, coarse=precision is not None)
            difference = _rounding.difference(name, found[name], wanted, allowance, expected.noise)
            if difference.ok or not _both_are_noise(name, found, expected, lowest):
                yield difference
