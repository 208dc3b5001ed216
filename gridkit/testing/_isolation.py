"""Runs a function in a child process, where a crash or a hang can be survived."""

import faulthandler
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch


class Died(Exception):
    pass


def _child(
    work: Callable[[], Iterator[Any]] | bytes, pipe: Connection, default_device: torch.device
) -> None:
    faulthandler.disable()
    if isinstance(work, bytes) and default_device.type != "cpu":
        torch.set_default_device(default_device)  # Only a fork inherits it.
    if not isinstance(work, bytes):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for item in (pickle.loads(work) if isinstance(work, bytes) else work)():
        pipe.send(item)


def isolated(work: Callable[[], Iterator[Any]], seconds: float, fork: bool) -> Iterator[Any]:
    """Yields what `work` yields, then raises Died unless it ended well.

    A fork takes any operator along, but cannot use CUDA.
    """
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    try:
        payload = work if fork else cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise TypeError(
            f"check_op: beside a GPU, isolate=True needs an operator that can be pickled: {error}\n"
            "Wrap it in a function that imports its extension."
        ) from None
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(payload, theirs, torch.empty(0).device))
    child.start()
    theirs.close()
    try:
        while ours.poll(seconds):
            try:
                yield ours.recv()
            except EOFError:
                child.join()
                break
        else:
            raise Died(f"it did not return within {seconds:g} s")
    finally:
        child.kill()
        child.join()
        ours.close()
    if child.exitcode < 0:
        raise Died(f"the process crashed ({signal.strsignal(-child.exitcode)})")
    if child.exitcode > 0:
        raise Died(f"the process exited with status {child.exitcode}")
