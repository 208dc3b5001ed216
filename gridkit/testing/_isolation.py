"""Makes trials in a fork, and goes on in another after each that ends the process."""

import faulthandler
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import BinaryIO

import torch

from gridkit.base import child, process
from gridkit.testing import _runs, _subject, _verdicts
from gridkit.testing._subject import Trial, first_line
from gridkit.testing._verdicts import Failure, Plan, Verdict

_MOST_PRINTED = 2**16
_TELLS_WHY = re.compile(r"what\(\):|[Aa]ssertion|[Ff]ailed|\b[Ee]rror\b")
# The name of the verdict for a plan that failed outside its trials.
PREPARATION = Trial("its preparation", lambda: iter(()), "values")


@functools.cache
def _import_what_trials_need() -> None:
    """torch imports these at first use, which would take each fork seconds."""
    with _runs.deterministic(), torch.enable_grad(), torch.inference_mode(False):
        import torch.fx.experimental.symbolic_shapes as _  # noqa: F401


def _tail(log: BinaryIO, start: int) -> str:
    start = max(start, _size(log) - _MOST_PRINTED)
    return os.pread(log.fileno(), _MOST_PRINTED, start).decode(errors="replace")


def _size(log: BinaryIO) -> int:
    return os.fstat(log.fileno()).st_size


def _go_on(plan: Plan, done: list[Verdict], log: BinaryIO, tell: child.Tell) -> None:
    def printed(start: int) -> str:
        child.flush()
        return _tail(log, start)

    _subject.before_each_call = functools.partial(tell, "a call", None)
    try:
        for trial in itertools.islice(plan(done), len(done), None):
            start = _size(log)
            tell("a trial", (replace(trial, differences=iter, shows=str), start))  # type: ignore[arg-type]
            done.append(verdict := _verdicts.judge(trial, functools.partial(printed, start)))
            tell("a verdict", verdict)
            if verdict.failure is Failure.CUDA:
                return
    except Exception as error:
        tell("a verdict", _verdicts.failed(PREPARATION, Failure.RAISED, first_line(error)))
    tell("the end", True)


def _in_the_fork(work: Callable[[child.Tell], None], log: BinaryIO, tell: child.Tell) -> None:
    faulthandler.disable()
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    default_device = torch.empty(0).device

    def with_the_default_device() -> None:
        if default_device.type != "cpu":
            torch.set_default_device(default_device)
        work(tell)

    # OpenMP's threads do not survive a fork, but a new thread gets new ones, so races still show.
    ThreadPoolExecutor(1).submit(with_the_default_device).result()


def _one_life(plan: Plan, done: list[Verdict], seconds: float, log: BinaryIO) -> bool:
    """Adds the verdicts of one fork. Returns whether the plan has ended."""
    work = functools.partial(_in_the_fork, functools.partial(_go_on, plan, done, log), log)
    life, trial, start = child.follow(work, seconds), PREPARATION, _size(log)
    try:
        while (told := next(life)) is not True:
            if isinstance(told, Verdict):
                done.append(told)
                if told.failure is Failure.CUDA:
                    return False
                trial = PREPARATION
            elif told:
                trial, start = told
        return True
    except StopIteration as end:
        outcome: process.Outcome = end.value
    finally:
        life.close()
    if outcome.status is None:
        detail = f"it did not return within {seconds:g} s"
    else:
        lines = _tail(log, start).strip().splitlines()
        last_words = [line for line in lines if _TELLS_WHY.search(line)][:1] or lines[-1:]
        detail = f"the process {outcome.ending}"
        detail += f", after printing: {last_words[0].strip()[:300]}" if last_words else ""
    done.append(_verdicts.failed(trial, Failure.DEATH, detail))
    return trial is PREPARATION


def in_forks(
    plan: Plan, seconds: float, echo: Callable[[str], object] | None = None
) -> list[Verdict]:
    """A fork can use CUDA only if this process has not. `echo` gets what the trials printed."""
    _import_what_trials_need()
    done: list[Verdict] = []
    with process.unnamed_file() as log:
        while not _one_life(plan, done, seconds, log):
            pass
        (echo or sys.stdout.write)(_tail(log, 0))
    return done
