"""Runs the checks on one operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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


def _result(check: str, case: str, status: Status, detail: str = "") -> Result:
    again = f"check_op(op, inputs, ..., checks=[{check!r}]), in the case {case!r}"
    return Result(check, case, status, detail, again if status == "failed" else "")


def _outcome(check: str, trial: Trial) -> Result:
    try:
        bad = [difference for difference in trial.differences() if not difference.ok]
    except Skip as reason:
        return _result(check, trial.case, "skipped", str(reason))
    except Unsupported as refusal:
        return _result(check, trial.case, "unsupported", str(refusal))
    except Exception as error:
        return _result(check, trial.case, "failed", f"it raised {first_line(error)}")
    if bad:
        return _result(check, trial.case, "failed", max(bad, key=lambda d: d.excess).worst)
    return _result(check, trial.case, "passed")


def _judge(check: str, trial: Trial) -> Result:
    """Rounding to TF32 or bfloat16 is the user's choice, and no fault of the operator."""
    with _precision.full_precision():
        result = _outcome(check, trial)
    if _precision.CUDNN_SWITCH_ERROR in result.detail:
        with _precision.full_precision(cudnn=False):
            result = _outcome(check, trial)
    return result


def _judge_all(trials: list[tuple[str, Trial]]) -> Iterator[Result]:
    return (_judge(check, trial) for check, trial in trials)


def _judge_isolated(trials: list[tuple[str, Trial]], seconds: float, fork: bool) -> list[Result]:
    results: list[Result] = []
    while len(results) < len(trials):
        try:
            for result in isolated(partial(_judge_all, trials[len(results) :]), seconds, fork):
                results.append(result)
                # After a CUDA error the process is of no more use.
                if result.status == "failed" and "CUDA error" in result.detail:
                    break
            else:
                if len(results) < len(trials):
                    raise Died("the process exited")
        except Died as death:
            if len(results) < len(trials):
                check, trial = trials[len(results)]
                results.append(_result(check, trial.case, "failed", str(death)))
    return results


def _names(given: str | Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in CHECKS]:
        raise ValueError(f"check_op: expected checks among {list(CHECKS)}, found {unknown}.")
    return names


def _example(subject: Subject) -> Iterator[Any]:
    """If the example itself fails, no other trial says anything."""
    plain = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, list(subject.inputs)
    )
    if not subject.evaluate(inputs=plain):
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

    `inputs` are its positional arguments, and are never changed. `mutates` names those that it is
    meant to write to, `output_dtype` a dtype that it always returns, and `random` says that it
    draws random numbers. `tolerance` is relative to the largest value. With `isolate`, trials run
    in a child process, so that a crash, or a hang of `timeout` seconds, becomes a failure.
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
    if torch.cuda.is_available():
        on_gpu = subject.device.type == "cuda"
        subject.gpu = (
            subject.device if on_gpu else torch.device("cuda", torch.cuda.current_device())
        )

    def judged(trials: list[tuple[str, Trial]]) -> list[Result]:
        if isolate:
            return _judge_isolated(trials, timeout, fork=subject.gpu is None)
        return list(_judge_all(trials))

    (example,) = judged([("values", Trial("the example", partial(_example, subject)))])
    if example.status == "failed":
        return Report((example,))
    names = [name for name in _names(checks) if name not in _names(skip)]
    trials = [(name, trial) for name in names for trial in CHECKS[name](subject)]
    # Autograd refuses a write to an input, which would fail every other trial too.
    writes = judged([pair for pair in trials if pair[1].case == _value_checks.WRITES])
    if any(result.detail.startswith("it wrote") for result in writes):
        return Report(tuple(writes))
    rest = [pair for pair in trials if pair[1].case != _value_checks.WRITES]
    return Report(tuple(sorted(judged(rest) + writes, key=lambda r: names.index(r.check))))


def assert_op(
    op: Callable[..., Any],
    inputs: Sequence[Any],
    reference: Callable[..., Any] | None = None,
    **options: Any,
) -> Report:
    """`check_op` for pytest: it raises AssertionError with the table if anything failed."""
    __tracebackhide__ = True
    report = check_op(op, inputs, reference, **options)
    if not report.ok:
        failed = ", ".join(dict.fromkeys(failure.check for failure in report.failures))
        raise AssertionError(f"the operator failed these checks: {failed}\n{report}")
    return report
