"""The backward pass against finite differences."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError
from torch.utils import _pytree as pytree

from gridkit.testing import _runs
from gridkit.testing._subject import (
    Skip,
    Subject,
    Trial,
    Unsupported,
    first_line,
    is_refusal,
    wrong,
)
from gridkit.toolchain.difference import Difference

_DIRECTIONS = 4
# The second step is for an operator that computes in float32 whatever it is given.
_STEPS: dict[torch.dtype, list[dict[str, Any]]] = {
    torch.float64: [
        {"eps": 1e-6, "atol": 1e-5, "rtol": 1e-3},
        {"eps": 1e-3, "atol": 1e-3, "rtol": 2e-3},
    ],
    torch.float32: [{"eps": 1e-3, "atol": 2e-2, "rtol": 5e-2}],
}


def _along_directions(
    subject: Subject, dtype: torch.dtype, chosen: int
) -> Callable[[Tensor], Tensor]:
    """A few seeded directions of one input and of the results, so that the size costs nothing."""
    op, args = _runs.prepare(subject.op, subject.inputs, dtype=dtype)
    start = _runs.tensors_in(args)[chosen]

    def directions(like: Tensor, seed: int) -> Tensor:
        random = torch.Generator("cpu").manual_seed(seed)
        return torch.randn(_DIRECTIONS, like.numel(), generator=random, device="cpu").to(like)

    def function(steps: Tensor) -> Tensor:
        moved = start.detach() + (steps @ directions(start, 0)).view(start.shape)
        given = pytree.tree_map_only(
            Tensor, lambda x: moved if x is start else x.detach().clone(), args
        )
        with torch.random.fork_rng([start.device] if start.is_cuda else []):
            outputs = _runs.tensors_in(subject.protected(op)(*given))
        total = torch.zeros(_DIRECTIONS, dtype=torch.float64, device="cpu")
        for n, out in enumerate(outputs):
            out = torch.view_as_real(out) if out.is_complex() else out
            if out.is_floating_point() and out.requires_grad:
                finite = out.flatten().double().nan_to_num(0, 0, 0)
                projected = (directions(finite, n + 1) @ finite).cpu()
                total = total + projected / max(1, len(finite)) ** 0.5
        return total

    return function


def _disagreement(subject: Subject, chosen: int, dtype: torch.dtype) -> str:
    function = _along_directions(subject, dtype, chosen)
    device = subject.tensors[chosen].device
    zero = torch.zeros(_DIRECTIONS, dtype=dtype, device=device, requires_grad=True)
    if not function(zero).requires_grad:
        raise Unsupported("its results do not require a gradient")
    worst = ""
    for step in _STEPS[dtype]:
        try:
            torch.autograd.gradcheck(
                function, (zero,), check_undefined_grad=False, nondet_tol=step["atol"], **step
            )
            return ""
        except GradcheckError as error:
            worst = worst or _worst(function, zero, step["eps"]) or first_line(error)
    return worst


def _of_input(subject: Subject, chosen: int) -> Iterator[Difference]:
    for dtype in _STEPS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                worst = _disagreement(subject, chosen, dtype)
        except Exception as error:
            if not is_refusal(error):
                raise
            if dtype == torch.float32 or _runs.NO_DERIVATIVE.search(str(error)):
                raise Unsupported(first_line(error)) from error
        else:
            if worst:
                yield wrong(worst)
            return


def _worst(function: Callable[[Tensor], Tensor], zero: Tensor, eps: float) -> str:
    backward = torch.autograd.functional.jacobian(function, zero).T.cpu()
    steps = torch.eye(_DIRECTIONS, dtype=zero.dtype, device=zero.device).requires_grad_() * eps
    finite = torch.stack(
        [(function(step) - function(-step)).detach() / (2 * eps) for step in steps]
    )
    at = int((backward - finite).abs().nan_to_num(torch.inf).argmax())
    ours, theirs = float(backward.flatten()[at]), float(finite.flatten()[at])
    words = f"the backward pass gives {ours:.6g}, and finite differences {theirs:.6g}"
    return "" if ours == theirs else f"along one direction {words}"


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
    yield from _of_input(as_function, list(state).index(name))


def gradient(subject: Subject) -> Iterator[Trial]:
    floats = [
        n
        for n, x in enumerate(subject.tensors)
        if x.is_floating_point() and x.layout == torch.strided
    ]
    marked = [n for n in floats if subject.tensors[n].requires_grad]
    for chosen in marked or floats:
        yield Trial(f"of tensor {chosen}", partial(_of_input, subject, chosen))
    if isinstance(module := subject.op, torch.nn.Module):
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                yield Trial(f"of {name}", partial(_of_parameter, subject, module, name))
    if isinstance(subject.op, torch._ops.OpOverload) and subject.op.namespace != "aten":
        yield Trial("its registration", partial(_registration, subject))
