"""Runs the checks on one operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gridkit.base.difference import Difference
from gridkit.testing import (
    _dtype_checks,
    _gpu_checks,
    _gradient_check,
    _helper,
    _isolation,
    _precision,
    _value_checks,
    _verdicts,
)
from gridkit.testing._report import Report, Result, Status
from gridkit.testing._subject import Run, Subject, Trial
from gridkit.testing._verdicts import Failure, Verdict

CHECKS: dict[str, Callable[[Subject], Iterator[Trial]]] = {
    "values": _value_checks.values,
    "dtype": _dtype_checks.dtype,
    "autocast": _dtype_checks.autocast,
    "layout": _value_checks.layout,
    "empty": _value_checks.empty,
    "gradient": _gradient_check.gradient,
    "repeat": _value_checks.repeat,
    "inputs_unchanged": _value_checks.inputs_unchanged,
    "stream": _gpu_checks.stream,
    "device": _gpu_checks.device,
}


def _result(verdict: Verdict) -> Result:
    check, case, reproduce = verdict.check, verdict.case, ""
    if verdict.status == Status.FAILED:
        reproduce = f"check_op(op, inputs, ..., checks=[{check!r}]), in the case {case!r}"
    return Result(check, case, verdict.status, verdict.detail, reproduce)


def _names(given: str | Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in CHECKS]:
        raise ValueError(f"check_op: expected checks among {list(CHECKS)}, found {unknown}.")
    return names


def _detached_run(subject: Subject) -> Run:
    return subject.evaluate(inputs=subject.detached_inputs())


def _example(subject: Subject) -> Iterator[Difference]:
    if not _detached_run(subject):
        raise TypeError("it returned no tensor. If it writes to its inputs, name them in `mutates`")
    yield from ()


def _is_finite(subject: Subject) -> Iterator[Difference]:
    """The example may lie outside the operator's domain, which only a reference can show."""
    detached = replace(subject, inputs=subject.detached_inputs())
    found = list(_value_checks.not_finite(detached))
    reference = subject.reference and replace(detached, op=subject.reference)
    if found and not (reference and any(_value_checks.not_finite(reference))):
        yield from found


def _first_look(subject: Subject) -> Run:
    """The example's results, with the gradients unless autograd refuses a write to an input."""
    try:
        return subject.evaluate()
    except RuntimeError:
        return _detached_run(subject)


def _trials(subject: Subject, names: list[str], done: list[Verdict]) -> Iterator[Trial]:
    """If the example itself fails, no other trial says anything."""
    shows = (lambda: dict(_first_look(subject))) if subject.gpu else (lambda: None)
    yield Trial("the example", partial(_example, subject), "values", shows=shows)
    if done[0].failure:
        return
    yield Trial("the example", partial(_is_finite, subject), "values")
    if done[1].failure:
        return
    trials = [replace(trial, check=name) for name in names for trial in CHECKS[name](subject)]
    writes = [trial for trial in trials if trial.looks_for_writes]
    yield from writes
    # Autograd refuses a write to an input, which would fail every other trial too.
    if not any(verdict.failure is Failure.VALUES for verdict in done[2 : 2 + len(writes)]):
        others = [trial for trial in trials if not trial.looks_for_writes]
        # What may cost the process its GPU comes last.
        yield from sorted(others, key=lambda trial: trial.may_lack_the_path)


def _is_the_same_here(subject: Subject, example: Verdict) -> bool:
    """A new process imports modules afresh, so it lacks what the caller has changed in them."""
    if example.failure:
        return example.failure is not Failure.RAISED

    def agree(one: Run, other: Run) -> bool:
        return all(difference.ok for difference in subject.compare(one, other))

    with _precision.full_precision(), torch.enable_grad():
        here = _first_look(subject)
        there = Run(example.shown, here.noise)
        if here.keys() != there.keys():
            return False
        return subject.random or agree(there, here) or not agree(_first_look(subject), here)


def _verdicts_apart(subject: Subject, plan: _verdicts.Plan, seconds: float) -> list[Verdict]:
    if subject.gpu is None:
        return _isolation.in_forks(plan, seconds)
    done = _helper.in_a_new_process(plan, seconds, roots=[subject.op, subject.reference])
    if not _is_the_same_here(subject, done[0]):
        raise _helper.NotSent(done[0].detail or "it gives other results there")
    return done


def _report(done: list[Verdict], names: list[str], notes: tuple[str, ...]) -> Report:
    if failed := [verdict for verdict in done[:2] if verdict.failure]:
        return Report((_result(failed[0]),), notes)
    results = sorted(map(_result, done[2:]), key=lambda result: names.index(result.check))
    if all(result.status == Status.SKIPPED for result in results):
        detail = "every trial was skipped, so nothing is known. Choose other checks"
        results.append(Result(names[0], "any trial", Status.FAILED, detail))
    return Report(tuple(results), notes)


def check_op(
    op: Callable[..., Any],
    inputs: Sequence[Any],
    reference: Callable[..., Any] | None = None,
    *,
    checks: str | Iterable[str] = tuple(CHECKS),
    skip: str | Iterable[str] = (),
    mutates: int | Iterable[int] = (),
    output_dtype: torch.dtype | None = None,
    random: bool = False,
    tolerance: float | None = None,
    isolate: bool = True,
    timeout: float = 120,
) -> Report:
    """Tries a callable or a module in the ways in which extensions usually break.

    While it runs, the TF32 and bfloat16 shortcuts of cuBLAS, cuDNN and oneDNN are off. From torch
    2.9, reading `torch.backends.cudnn.allow_tf32` raises in that state, so an operator that reads
    it is checked with cuDNN off. The operator runs under your default device.

    Args:
        op: The operator.
        inputs: Its positional arguments. It runs on copies, so they never change.
        reference: A callable that gives the right result.
        checks: Which checks run.
        skip: Which of those do not.
        mutates: The positions of the arguments that it is meant to write to.
        output_dtype: A dtype that it always returns.
        random: Whether it draws random numbers.
        tolerance: The allowed error, relative to the largest value. It replaces the default, except
            in the check "gradient".
        isolate: Runs the trials in a child process, so that a crash, a hang or a lost CUDA context
            fails one trial. Without a GPU that is a fork. Beside a GPU it is a new process, and if
            the operator cannot be sent there, it runs in yours and the report says so. Pass
            `False` to debug the operator, or to see its side effects.
        timeout: With `isolate`, the seconds after which a call of the operator counts as hung.

    Returns:
        A report with a result for each trial.

    Examples:
        >>> x = torch.randn(3, 4, requires_grad=True)
        >>> gridkit.testing.check_op(torch.sin, (x,)).ok
        True
        >>> report = gridkit.testing.check_op(lambda x: x.double().sin(), (x,), checks="dtype")
        >>> report.ok
        False
    """
    if not callable(op) or not isinstance(inputs, tuple | list):
        found = f"{type(op).__name__} and {type(inputs).__name__}"
        raise TypeError(f"check_op: expected a callable and a tuple of inputs, found {found}.")
    written = (mutates,) if isinstance(mutates, int) else tuple(mutates)
    if any(not 0 <= n < len(inputs) for n in written):
        raise ValueError(
            f"check_op: expected `mutates` from 0 to {len(inputs) - 1}, found {written}."
        )
    if isinstance(op, torch.nn.Module) and any(map(torch.nn.parameter.is_lazy, op.parameters())):
        raise ValueError(
            "check_op: expected an initialised module, found a lazy one. Call it once."
        )
    subject = Subject(op, inputs, reference, written, output_dtype, random, tolerance)
    if subject.device.type == "cuda":
        subject.gpu = subject.device
    elif torch.cuda.is_available():
        subject.gpu = torch.device("cuda", torch.cuda.current_device())

    names = [name for name in _names(checks) if name not in _names(skip)]
    if not names:
        raise ValueError("check_op: expected at least one check, found none that is not skipped.")
    plan, notes = partial(_trials, subject, names), []
    if isolate:
        try:
            return _report(_verdicts_apart(subject, plan, timeout), names, ())
        except _helper.NotSent as reason:
            notes = [f"It ran in the caller's process, as it cannot be sent to another: {reason}"]
    return _report(_verdicts.here(plan), names, tuple(notes))


def assert_op(
    op: Callable[..., Any],
    inputs: Sequence[Any],
    reference: Callable[..., Any] | None = None,
    **options: Any,
) -> Report:
    """`check_op` for pytest.

    Args:
        op: The operator.
        inputs: Its positional arguments.
        reference: A callable that gives the right result.
        **options: Those of `check_op`.

    Returns:
        The report, if nothing failed.

    Raises:
        AssertionError: A check failed. The message is the report's table.

    Examples:
        >>> gridkit.testing.assert_op(torch.relu_, (torch.randn(3, 4),), mutates=0).ok
        True
    """
    __tracebackhide__ = True
    report = check_op(op, inputs, reference, **options)
    if not report.ok:
        failed = ", ".join(dict.fromkeys(failure.check for failure in report.failures))
        raise AssertionError(f"the operator failed these checks: {failed}\n{report}")
    return report
