"""The backward pass against finite differences."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base.difference import Difference
from gridkit.testing import _rounding, _runs
from gridkit.testing._finite_differences import Function, Problem, best_slope
from gridkit.testing._subject import (
    Skip,
    Subject,
    Trial,
    Unsupported,
    first_line,
    is_refusal,
    wrong,
)

# Outputs are checked apart, or a large one would hide a small one. Beyond this many, in groups.
_GROUPS = 4


class _NoGradient(Exception):
    """Autograd does not connect the results to the input."""


def _noise(shape: torch.Size, seed: int) -> Tensor:
    """Of either sign and never near zero, so that every element counts."""
    random = torch.Generator("cpu").manual_seed(seed)
    drawn = torch.rand(shape, generator=random, device="cpu", dtype=torch.float64) - 0.5
    return (drawn + 0.5 * drawn.sign()).bfloat16().double()


def _directions(start: Tensor, gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A few, so that the size costs nothing. The narrow ones show what few elements get wrong."""
    usual = _rounding.typical(start) or 1.0
    sizes = _rounding.sizes(start)
    # A move in proportion to each value never crosses zero, where most kinks and poles are.
    own = torch.where(sizes > 0, sizes, usual)
    yield "along a random direction", own * _noise(start.shape, 0)
    yield "along a random direction", own * _noise(start.shape, 1)
    yield "along a random direction", usual * _noise(start.shape, 2)
    yield "along a random direction", sizes * _noise(start.shape, 3)  # Zeros may be kinks.
    yield "along its gradient", sizes * gradient.nan_to_num(0).sign()
    if gradient.any():
        yield "where it gives no gradient", sizes * _noise(start.shape, 4) * (gradient == 0)
    for words, position in (("first", 0), ("last", -1)):
        single = torch.zeros_like(own).flatten()
        single[position] = own.flatten()[position]
        yield f"for the {words} element", single.view(start.shape)


def _as_vector(outputs: list[Tensor]) -> Tensor:
    real = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs]
    return torch.cat([x.to_dense().flatten().double().cpu() for x in real])


def _moves(function: Function, start: Tensor, at_start: Tensor, size: float, seed: int) -> Tensor:
    """How far each result moves when the input is nudged."""
    try:
        moved = function(_rounding.nudged(start, size, seed))
        return (moved - at_start).abs().nan_to_num(0, 0, 0)
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return torch.zeros_like(at_start)


def _is_counted(function: Function, start: Tensor, at_start: Tensor) -> Tensor:
    """All but infinities and huge constants, such as a mask's, whose rounding drowns the rest."""
    moves = _moves(function, start, at_start, 2**-5, 0) > 0
    is_huge = at_start.abs() > 1e3 * (_rounding.largest(at_start[moves]) or torch.inf)
    return at_start.isfinite() & ~is_huge


def _computes_in_float32(function: Function, start: Tensor, at_start: Tensor) -> bool:
    """Many kernels take float64 and compute in float32."""
    return start.dtype == torch.float64 and not _moves(function, start, at_start, 2**-32, 0).any()


def _rounding_of(function: Function, start: Tensor, at_start: Tensor, precision: str) -> Tensor:
    """The last place of each result, or what is measured if terms cancel in it."""
    last_place = torch.finfo(getattr(torch, precision))
    rounding = last_place.eps * (_rounding.sizes(at_start) + last_place.tiny)
    rounding = rounding.clamp(min=1e-150)  # Below this, the squares in a norm underflow.
    for seed in range(3):
        moves = _moves(function, start, at_start, 4 * torch.finfo(start.dtype).eps, seed)
        rounding = rounding.maximum(moves)
    return rounding


def _problems(subject: Subject, chosen: int, dtype: torch.dtype) -> Iterator[Problem]:
    """One for each output that has a gradient."""
    op, args = _runs.prepare(subject.op, subject.inputs, dtype=dtype)
    given = _runs.tensors_in(args)[chosen]
    start = given.detach()

    def outputs_at(values: Tensor) -> list[Tensor]:
        # The others keep `requires_grad`, so that an input that is left out of the graph shows.
        leaf = values.requires_grad_()
        copies = pytree.tree_map_only(
            Tensor,
            lambda x: leaf if x is given else x.detach().clone().requires_grad_(x.requires_grad),
            args,
        )
        # A module may carry state from one call to the next.
        function = _runs.copy_of(op) if isinstance(op, torch.nn.Module) else op
        with torch.random.fork_rng([start.device] if start.is_cuda else []):
            outputs = _runs.outputs_in(subject.protected(function)(*copies))
        return list({id(x): x for x in outputs.values()}.values())

    def vector_at(group: list[int], values: Tensor) -> Tensor:
        outputs = outputs_at(values.to(start, copy=True))
        return _as_vector([outputs[n].detach() for n in group])

    outputs = outputs_at(start.clone())
    differentiable = [n for n, out in enumerate(outputs) if out.requires_grad]
    if not differentiable:
        raise _NoGradient
    for first in range(min(_GROUPS, len(differentiable))):
        group = differentiable[first::_GROUPS]
        function = partial(vector_at, group)
        leaf = start.clone()
        outputs = outputs_at(leaf)
        vector = _as_vector([outputs[n] for n in group])
        at_start = vector.detach().clone()
        weights = _noise(vector.shape, 5) * _is_counted(function, start, at_start)
        (gradient,) = torch.autograd.grad(vector, leaf, weights, allow_unused=True)
        if gradient is None and not (given.requires_grad or _is_reached(vector, leaf)):
            raise _NoGradient
        gradient = torch.zeros_like(start) if gradient is None else gradient.to_dense()
        point = start.float() if _computes_in_float32(function, start, at_start) else start
        precision = _rounding.least_precise(point, *(outputs[n] for n in group))
        rounding = _rounding_of(function, point, at_start, precision)
        yield Problem(function, point, at_start, rounding, weights, _rounding.widened(gradient))


def _is_reached(output: Tensor, leaf: Tensor) -> bool:
    """Whether the graph leads from the one to the other, even if no gradient arrives."""
    waiting, seen = [output.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if getattr(node, "variable", None) is leaf:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _undefined(problem: Problem) -> Tensor:
    """Elements at a pole or outside the domain. Beside finite results, NaN is a fault."""
    if problem.at_start.isfinite().all():
        return problem.gradient.isinf()
    return ~problem.gradient.isfinite()


def _disagreement(subject: Subject, chosen: int, dtype: torch.dtype) -> str:
    is_resolved = False
    for problem in _problems(subject, chosen, dtype):
        for words, direction in _directions(problem.start, problem.gradient):
            direction = direction.masked_fill(_undefined(problem), 0)
            slope = best_slope(problem, direction) if direction.any() else None
            if slope and slope.disagrees:
                found = f"the backward pass gives {slope.backward:.6g}"
                return f"{words} {found}, and finite differences {slope.finite:.6g}"
            is_resolved |= slope is not None
    if not is_resolved:
        raise Skip("finite differences find no slope beyond rounding: the results are flat or jump")
    return ""


def _reference_has_gradient(subject: Subject, chosen: int) -> bool:
    if subject.reference is None:
        return False
    gradient = subject.evaluate(subject.reference).get(f"gradient {chosen}")
    return gradient is not None and bool(gradient.any())


def _moves_smoothly(subject: Subject, chosen: int) -> bool:
    """Whether a result follows that input in even steps, as no choice or rounding does."""

    def result_at(factor: float) -> Tensor:
        numbers = itertools.count()
        inputs = pytree.tree_map_only(
            Tensor,
            lambda x: x.detach() * factor if next(numbers) == chosen else x.detach(),
            list(subject.inputs),
        )
        floats = [x for x in subject.attempt(inputs=inputs).values() if x.is_floating_point()]
        return _as_vector([torch.zeros(0), *floats])

    step = torch.finfo(subject.tensors[chosen].dtype).eps ** 0.5
    start, near, far = (result_at(1 - n * step) for n in range(3))
    if not start.shape == near.shape == far.shape:
        return False
    first, second = near - start, far - near
    moved = (first != 0) | (second != 0)
    even = (first - second).abs() < 0.5 * first.abs()
    return bool(moved.any() and even[moved].double().mean() > 0.5)


def _missing_gradient(subject: Subject, chosen: int) -> str:
    if _reference_has_gradient(subject, chosen):
        return "its results do not require a gradient, and those of the reference do"
    is_wanted = subject.reference is None and subject.tensors[chosen].requires_grad
    if is_wanted and _moves_smoothly(subject, chosen):
        return "its results depend on this input, which requires a gradient, and they give it none"
    raise Unsupported("its results do not require a gradient")


def of_input(
    subject: Subject, chosen: int, dtypes: Sequence[torch.dtype] = (torch.float64, torch.float32)
) -> Iterator[Difference]:
    if not subject.tensors[chosen].numel():
        raise Skip("it has no elements")
    for dtype in dtypes:
        try:
            with warnings.catch_warnings(), torch.enable_grad():
                warnings.simplefilter("ignore")
                worst = _disagreement(subject, chosen, dtype)
        except _NoGradient:
            worst = _missing_gradient(subject, chosen)
        except Exception as error:
            if not is_refusal(error):
                raise
            if dtype == dtypes[-1] or _runs.NO_DERIVATIVE.search(str(error)):
                raise Unsupported(first_line(error)) from error
            continue
        if worst:
            yield wrong(worst)
        return


def _registration(subject: Subject) -> Iterator[Difference]:
    op, args = _runs.prepare(subject.op, subject.inputs)
    if not any(x.requires_grad for x in subject.tensors):
        raise Skip("no input requires a gradient")
    tests = ("test_schema",) if subject.mutates else ("test_schema", "test_autograd_registration")
    plain = pytree.tree_map_only(Tensor, Tensor.detach, args) if subject.mutates else args
    report = torch.library.opcheck(op, tuple(plain), test_utils=tests, raise_exception=False)  # type: ignore[arg-type]
    for name, result in report.items():
        if result != "SUCCESS":
            yield wrong(f"opcheck's {name}: {result}")


def _of_parameter(subject: Subject, module: torch.nn.Module, name: str) -> Iterator[Difference]:
    module = _runs.copy_of(module)
    state = dict(module.named_parameters()) | dict(module.named_buffers())

    def call(given: dict[str, Tensor], *args: Any) -> Any:
        return torch.func.functional_call(module, given, args)

    written = tuple(n + 1 for n in subject.mutates)
    as_function = Subject(call, (state, *subject.inputs), mutates=written)
    yield from of_input(as_function, list(state).index(name))


def gradient(subject: Subject) -> Iterator[Trial]:
    floats = [
        n
        for n, x in enumerate(subject.tensors)
        if x.is_floating_point() and x.layout == torch.strided
    ]
    marked = [n for n in floats if subject.tensors[n].requires_grad]
    for chosen in marked or floats:
        yield Trial(f"of tensor {chosen}", partial(of_input, subject, chosen))
    if isinstance(module := subject.op, torch.nn.Module):
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                yield Trial(f"of {name}", partial(_of_parameter, subject, module, name))
    if isinstance(subject.op, torch._ops.OpOverload) and subject.op.namespace != "aten":
        yield Trial("its registration", partial(_registration, subject))
