"""Child processes that may hang or crash."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

# A killed child that is stuck inside the kernel driver may never die, so it is left behind.
SECONDS_TO_DIE = 2


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it was stopped at the time limit.
    output: str  # Both streams.
    seconds: float  # The time limit.

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"did not answer within {self.seconds:g} s"
        if self.status < 0:
            return f"crashed ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"

    @property
    def first_error(self) -> str:
        lines = [line.strip() for line in self.output.splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line.lower() or "fatal" in line.lower()]
        if errors:
            return errors[0][:300]
        if lines:
            return lines[-1][:300]
        return f"it {self.ending}"


def unnamed_file() -> BinaryIO:
    """A file in memory, as a container may have no folder to write to."""
    if hasattr(os, "memfd_create"):  # Some builds of Python lack it.
        return open(os.memfd_create("gridkit"), "w+b")
    return tempfile.TemporaryFile()


def _wait(
    child: subprocess.Popen[bytes], seconds: float, stop: Callable[[], bool] | None
) -> int | None:
    deadline = time.monotonic() + seconds
    while True:
        left = deadline - time.monotonic()
        if left <= 0 or (stop is not None and stop()):
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(min(left, 0.2))


def run(
    command: Sequence[str],
    seconds: float,
    env: Mapping[str, str] | None = None,
    stop: Callable[[], bool] | None = None,
    pass_fds: Sequence[int] = (),
) -> Outcome:
    """`stop` is asked now and then whether to give up before the time limit."""
    # A file and no pipe: a child that is stuck inside the kernel driver never closes its end.
    with unnamed_file() as log:
        try:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(127, f"error: {error}", seconds)
        status = None
        try:
            status = _wait(child, seconds, stop)
        finally:
            if status is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait(SECONDS_TO_DIE)
        log.seek(0)
        return Outcome(status, log.read().decode(errors="replace"), seconds)
