"""Work that may crash or hang, done in a child process that tells its parent how far it got."""

import base64
import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gridkit.errors import Code, Finding, UsageError
from gridkit.toolchain import process

Tell = Callable[[str, Any], None]  # The step, and the result so far.

_PREFIX, _END = "gridkit-child ", "done"
_PR_SET_PDEATHSIG = 1
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _main; _main()"


@dataclass(frozen=True)
class Ending:
    value: Any
    status: str  # "finished", "crashed" or "hung".
    cause: Finding | None = None


def _encode(value: object) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _tell(step: str, value: object) -> None:
    print(f"\n{_PREFIX}{_encode((step, value))}.", flush=True)


def _main() -> None:
    # Or a child that hangs would outlive a rank that the launcher kills, and keep its GPU.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent, work = pickle.loads(base64.b64decode(sys.argv[1]))
    if os.getppid() != parent:
        return
    try:
        _tell(_END, work(_tell))
    except UsageError as error:
        _tell(_END, error)
    os._exit(0)  # The result is out, and a broken driver may hang in its clean-up.


def run(
    work: Callable[[Tell], Any], what: str, seconds: float, stop: Callable[[], bool] | None = None
) -> Ending:
    command = [sys.executable, "-c", _START, _encode((os.getpid(), work)), *sys.path]
    outcome = process.run(command, seconds, stop=stop)
    lines = outcome.output.splitlines()
    told = [line for line in lines if line.startswith(_PREFIX) and line.endswith(".")]
    step, value = "starting", None
    if told:
        step, value = pickle.loads(base64.b64decode(told[-1][len(_PREFIX) : -1]))
    if step == _END:
        return Ending(value, "finished")
    fix = "Check the node with nvidia-smi and dmesg, or take it out of the job."
    if outcome.status is None:
        fix += " If it is only slow, raise --timeout."
        return Ending(value, "hung", Finding.error(Code.HUNG, what, f"hung at: {step}.", fix))
    message = f"{outcome.ending} at: {step}."
    if words := [line.strip() for line in lines if line.strip() and not line.startswith(_PREFIX)]:
        message += f" Its last words: {words[-1][:300]}"
    return Ending(value, "crashed", Finding.error(Code.CRASHED, what, message, fix))
