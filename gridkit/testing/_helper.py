"""A process that has imported torch and never uses CUDA, so that its forks can.

Starting it takes seconds, and a fork of it a fraction of one. So it is kept for the next operator.
"""

import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

import torch

from gridkit.testing import _isolation
from gridkit.testing._parcel import Parcel
from gridkit.testing._subject import Trial, first_line
from gridkit.testing._verdicts import Plan, Verdict

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve()"
_IS_INSIDE = "_GRIDKIT_IN_HELPER"
_one_at_a_time = threading.Lock()


class NotSent(Exception):
    """The trials cannot be made in another process."""


@dataclass(frozen=True)
class _Job:
    plan: Parcel
    seconds: float
    environment: dict[str, str]
    default_device: torch.device
    default_dtype: torch.dtype
    random_state: torch.Tensor

    def trials(self, done: list[Verdict]) -> Iterator[Trial]:
        os.environ.clear()
        os.environ.update(self.environment | {_IS_INSIDE: "1"})
        torch.set_default_dtype(self.default_dtype)
        plan: Plan = self.plan.opened()
        torch.set_rng_state(self.random_state)
        if self.default_device.type != "cpu":
            torch.set_default_device(self.default_device)
        return plan(done)


def _serve() -> None:
    caller = Connection(int(sys.argv[1]))
    try:
        while True:
            job: _Job = pickle.loads(caller.recv_bytes())
            printed: list[str] = []
            done = _isolation.in_forks(job.trials, job.seconds, printed.append)
            caller.send_bytes(pickle.dumps((done, "".join(printed))))
    except (EOFError, ConnectionError):
        os._exit(0)


@functools.cache
def _helper_of(pid: int) -> tuple[subprocess.Popen[bytes], Connection]:
    """By the caller's id, as its forks must not share one."""
    ours, theirs = Pipe()
    with theirs:
        helper = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # It outlives a Ctrl-C in a notebook.
        )
    return helper, ours


def _ask(job: _Job) -> tuple[list[Verdict], str]:
    helper, connection = _helper_of(os.getpid())
    try:
        connection.send_bytes(pickle.dumps(job))
        answer: tuple[list[Verdict], str] = pickle.loads(connection.recv_bytes())
    except BaseException:
        helper.kill()
        helper.wait()
        _helper_of.cache_clear()
        raise
    return answer


def in_a_new_process(plan: Plan, seconds: float, roots: Sequence[object]) -> list[Verdict]:
    """`roots` are those of `by_value`."""
    if os.environ.get(_IS_INSIDE):
        raise RuntimeError("importing its module calls check_op")
    try:
        parcel = Parcel.of(plan, roots)
    except Exception as error:  # An object's own way of being pickled may raise anything.
        raise NotSent(first_line(error)) from None
    settings = torch.empty(0).device, torch.get_default_dtype(), torch.get_rng_state()
    with _one_at_a_time:
        try:
            done, printed = _ask(_Job(parcel, seconds, dict(os.environ), *settings))
        except (EOFError, ConnectionError):
            raise NotSent("the helper process has ended") from None
    if done[-1].case == _isolation.PREPARATION.case:
        raise NotSent(done[-1].detail)
    sys.stdout.write(printed)
    return done
