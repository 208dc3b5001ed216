"""Child processes that may hang or crash."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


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
        return (errors or lines[-1:] or [f"it {self.ending}"])[0][:300]


def _unnamed() -> int:
    """Some builds of Python lack memfd_create."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def run(
    command: Sequence[str],
    seconds: float,
    env: Mapping[str, str] | None = None,
    stop: Callable[[], bool] | None = None,
) -> Outcome:
    """`stop` is asked now and then whether to give up before the time limit."""
    # A file and no pipe: a child that is stuck inside the kernel driver never closes its end. It is
    # in memory, as a container may have no folder to write to.
    with open(
        os.memfd_create("gridkit") if hasattr(os, "memfd_create") else _unnamed(), "w+b"
    ) as log:
        try:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(127, f"error: {error}", seconds)
        status = None
        try:
            end = time.monotonic() + seconds
            while status is None and (left := end - time.monotonic()) > 0 and not (stop and stop()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = child.wait(min(left, 0.2))
        finally:
            if status is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait(2)
        log.seek(0)
        return Outcome(status, log.read().decode(errors="replace"), seconds)
