"""Makes one trial, and says how it ended."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from gridkit.testing import _precision
from gridkit.testing._report import Status
from gridkit.testing._subject import Skip, Trial, Unsupported, first_line

# What cudaGetErrorString says of a kernel that never ran. Many extensions print it and go on.
_FAILED_LAUNCH = re.compile(
    r".*(invalid device function|no kernel image is available|invalid configuration argument"
    r"|too many resources requested for launch|compiled with an unsupported toolchain"
    r"|device kernel image is invalid|PTX JIT compilation failed|driver version is insufficient"
    r"|(?i:error|fail).*: invalid argument).*"
)


class Failure(Enum):
    VALUES = auto()
    RAISED = auto()
    LAUNCH = auto()  # The operator printed a CUDA error, and returned.
    CUDA = auto()  # It raised one or left one behind, so the process is of no more use.
    DEATH = auto()  # The process crashed, exited or hung.


@dataclass(frozen=True)
class Verdict:
    check: str
    case: str
    status: Status
    detail: str = ""
    failure: Failure | None = None  # It stays set where that is no fault of the operator.
    shown: Any = None
    about: Any = None

    @staticmethod
    def of(
        trial: Trial, status: Status, detail: str = "", failure: Failure | None = None
    ) -> "Verdict":
        return Verdict(trial.check, trial.case, status, detail, failure, about=trial.about)


# Yields trials. Its argument holds a verdict for each one that it has yielded so far.
Plan = Callable[[list[Verdict]], Iterator[Trial]]


def failed(trial: Trial, failure: Failure, detail: str) -> Verdict:
    """An operator for CUDA alone that is given CPU tensors launches its kernels on them."""
    is_of_cuda = failure in (Failure.LAUNCH, Failure.CUDA) or "exited" in detail
    if trial.may_lack_the_path and (is_of_cuda or "Aborted" in detail):
        detail = f"it has no path for the CPU, and does not check for that: {detail}"
        return Verdict.of(trial, Status.UNSUPPORTED, detail, failure)
    return Verdict.of(trial, Status.FAILED, detail, failure)


def _compared(trial: Trial) -> Verdict:
    try:
        bad = [difference for difference in trial.differences() if not difference.ok]
    except Skip as reason:
        return Verdict.of(trial, Status.SKIPPED, str(reason))
    if bad:
        return failed(trial, Failure.VALUES, max(bad, key=lambda each: each.excess).worst)
    return Verdict.of(trial, Status.PASSED)


def _outcome(trial: Trial) -> Verdict:
    try:
        return replace(_compared(trial), shown=trial.shows())
    except Unsupported as refusal:
        return Verdict.of(trial, Status.UNSUPPORTED, str(refusal))
    except Exception as error:
        failure = Failure.CUDA if "CUDA error" in str(error) else Failure.RAISED
        return failed(trial, failure, f"it raised {first_line(error)}")


def _error_left_behind() -> str:
    if not torch.cuda.is_initialized():
        return ""
    try:
        torch.cuda.synchronize()
        torch.ones(1, device="cuda").item()  # torch checks for errors after each launch of its own.
    except RuntimeError as error:
        return first_line(error)
    return ""


def judge(trial: Trial, printed: Callable[[], str] = str) -> Verdict:
    """`printed` gives what the process has printed during the trial."""
    # Rounding to TF32 or bfloat16 is the user's choice, and no fault of the operator.
    with torch.enable_grad(), _precision.full_precision():
        verdict = _outcome(trial)
    if _precision.CUDNN_SWITCH_ERROR in verdict.detail:
        with torch.enable_grad(), _precision.full_precision(cudnn=False):
            verdict = _outcome(trial)
    if (left := _error_left_behind()) and verdict.failure is not Failure.CUDA:
        return failed(trial, Failure.CUDA, f"the next CUDA call after it raised {left}")
    # Where there is nothing to compute, a launch that fails loses nothing.
    if trial.check != "empty" and (line := _FAILED_LAUNCH.search(printed())):
        detail = f"a launch failed, and it only printed: {line[0].strip()[:300]}"
        return verdict if verdict.failure is Failure.CUDA else failed(trial, Failure.LAUNCH, detail)
    return verdict


def here(plan: Plan) -> list[Verdict]:
    """In this process. Once its CUDA context is lost, the later trials are skipped."""
    done: list[Verdict] = []
    is_lost = False
    for trial in plan(done):
        skipped = Verdict.of(trial, Status.SKIPPED, "the CUDA context is lost")
        done.append(skipped if is_lost else judge(trial))
        is_lost |= done[-1].failure is Failure.CUDA and bool(_error_left_behind())
    return done
