"""Takes trials, with torch's settings, to a child process, where a crash or a hang is survived."""

import faulthandler
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cloudpickle
import torch

from gridkit.base import child

Items = Callable[[], Iterator[Any]]


class Died(Exception):
    pass


def _in_a_fork(work: Items, tell: child.Tell) -> None:
    faulthandler.disable()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for item in work():
        tell("a trial", item)


def _in_a_new_process(pickled_work: bytes, default_device: torch.device, tell: child.Tell) -> None:
    faulthandler.disable()
    if default_device.type != "cpu":
        torch.set_default_device(default_device)  # Only a fork inherits it.
    work = pickle.loads(pickled_work)
    for item in work():
        tell("a trial", item)


def _pickled(work: Items) -> bytes:
    try:
        return bytes(cloudpickle.dumps(work))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise TypeError(
            f"check_op: beside a GPU, isolate=True needs an operator that can be pickled: {error}\n"
            "Wrap it in a function that imports its extension."
        ) from None


def isolated(work: Items, seconds: float, fork: bool) -> Iterator[Any]:
    """Yields what `work` yields, then raises Died unless it ended well.

    A fork takes any operator along, but cannot use CUDA.
    """
    if fork:
        in_child = partial(_in_a_fork, work)
    else:
        in_child = partial(_in_a_new_process, _pickled(work), torch.empty(0).device)
    outcome = yield from child.follow(in_child, seconds, fork)
    if outcome.status is None:
        raise Died(f"it did not return within {seconds:g} s")
    if not outcome.ok:
        raise Died(f"the process {outcome.ending}")
