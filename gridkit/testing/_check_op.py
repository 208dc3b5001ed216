"""Runs the checks on one operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gridkit.testing import _dtype_checks, _gpu_checks, _gradient_check, _precision, _value_checks
from gridkit.testing._isolation import Died, isolated
from gridkit.testing._report import Report, Result, Status
from gridkit.testing._subject import Skip, Subject, Trial, Unsupported, first_line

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


@dataclass(frozen=True)
class _Judged:
    result: Result
    wrong_values: bool = False  # It failed by what it computed, and not by raising or dying.


def _result(check: str, trial: Trial, status: Status, detail: str = "") -> Result:
    reproduce = ""
    if status == Status.FAILED:
        reproduce = f"check_op(op, inputs, ..., checks=[{check!r}]), in the case {trial.case!r}"
    return Result(check, trial.case, status, detail, reproduce)


def _outcome(check: str, trial: Trial) -> _Judged:
    try:
        bad = [difference for difference in trial.differences() if not difference.ok]
    except Skip as reason:
        return _Judged(_result(check, trial, Status.SKIPPED, str(reason)))
    except Unsupported as refusal:
        return _Judged(_result(check, trial, Status.UNSUPPORTED, str(refusal)))
    except Exception as error:
        return _Judged(_result(check, trial, Status.FAILED, f"it raised {first_line(error)}"))
    if bad:
        largest = max(bad, key=lambda difference: difference.excess)
        return _Judged(_result(check, trial, Status.FAILED, largest.worst), wrong_values=True)
    return _Judged(_result(check, trial, Status.PASSED))


def _judge(check: str, trial: Trial) -> _Judged:
    """Rounding to TF32 or bfloat16 is the user's choice, and no fault of the operator."""
    with _precision.full_precision():
        judged = _outcome(check, trial)
    if _precision.CUDNN_SWITCH_ERROR in judged.result.detail:
        with _precision.full_precision(cudnn=False):
            judged = _outcome(check, trial)
    return judged


def _judge_all(trials: list[tuple[str, Trial]]) -> Iterator[_Judged]:
    return (_judge(check, trial) for check, trial in trials)


def _judge_in_one_child(
    trials: list[tuple[str, Trial]], seconds: float, fork: bool
) -> list[_Judged]:
    """As many of the trials as the child lives through, and the one that it died in."""
    done: list[_Judged] = []
    cause = "the process exited"
    try:
        for judged in isolated(partial(_judge_all, trials), seconds, fork):
            done.append(judged)
            # After a CUDA error, which torch reports in these words, the process is of no more use.
            if judged.result.status == Status.FAILED and "CUDA error" in judged.result.detail:
                return done
    except Died as death:
        cause = str(death)
    if len(done) < len(trials):
        check, trial = trials[len(done)]
        done.append(_Judged(_result(check, trial, Status.FAILED, cause)))
    return done


def _judge_isolated(trials: list[tuple[str, Trial]], seconds: float, fork: bool) -> list[_Judged]:
    done: list[_Judged] = []
    while len(done) < len(trials):
        done += _judge_in_one_child(trials[len(done) :], seconds, fork)
    return done


def _names(given: str | Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in CHECKS]:
        raise ValueError(f"check_op: expected checks among {list(CHECKS)}, found {unknown}.")
    return names


def _example(subject: Subject) -> Iterator[Any]:
    """If the example itself fails, no other trial says anything."""
    if not subject.evaluate(inputs=subject.detached_inputs()):
        raise TypeError("it returned no tensor. If it writes to its inputs, name them in `mutates`")
    yield from ()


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
    isolate: bool = False,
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
        isolate: Runs the trials in a child process, so that a crash or a hang is a failure. Without
            a GPU that is a fork on one thread. Beside a GPU it is a new process, so cloudpickle
            must be able to carry the operator, and a script needs its `__main__` guard.
        timeout: With `isolate`, the seconds after which a trial counts as hung.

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

    def judge(trials: list[tuple[str, Trial]]) -> list[_Judged]:
        if isolate:
            return _judge_isolated(trials, timeout, fork=subject.gpu is None)
        return list(_judge_all(trials))

    (example,) = judge([("values", Trial("the example", partial(_example, subject)))])
    if example.result.status == Status.FAILED:
        return Report((example.result,))
    names = [name for name in _names(checks) if name not in _names(skip)]
    trials = [(name, trial) for name in names for trial in CHECKS[name](subject)]
    # Autograd refuses a write to an input, which would fail every other trial too.
    writes = judge([(name, trial) for name, trial in trials if trial.looks_for_writes])
    if any(judged.wrong_values for judged in writes):
        return Report(tuple(judged.result for judged in writes))
    others = judge([(name, trial) for name, trial in trials if not trial.looks_for_writes])
    results = [judged.result for judged in others + writes]
    results.sort(key=lambda result: names.index(result.check))
    return Report(tuple(results))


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
