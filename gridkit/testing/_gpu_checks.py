"""Checks that need a GPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base.difference import Difference
from gridkit.testing import _runs
from gridkit.testing._subject import Run, Skip, Subject, Trial, wrong


def _gpu(subject: Subject) -> torch.device:
    if subject.gpu is None:
        raise Skip("no GPU")
    return subject.gpu


def _destination(subject: Subject) -> torch.device | None:
    """An example that is on a GPU may keep some tensors on the CPU on purpose."""
    return None if subject.device.type == "cuda" else _gpu(subject)


def filled_late(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Calls it on a side stream, whose inputs only get their values after a delay."""
    late = pytree.tree_map_only(Tensor, torch.zeros_like, list(inputs))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(100_000_000)
        for to, source in zip(_runs.tensors_in(late), _runs.tensors_in(inputs), strict=True):
            to.copy_(source)
        result = function(*late)
    torch.cuda.synchronize()
    return result


def on_side_stream(subject: Subject) -> Iterator[Difference]:
    gpu = _gpu(subject)
    inputs = subject.detached_inputs()
    # This also loads the kernels, which may wait for the whole device and so hide the fault.
    expected = subject.attempt(device=_destination(subject), inputs=inputs)
    op, args = _runs.prepare(subject.op, inputs, _destination(subject))
    module = op if isinstance(op, torch.nn.Module) else None
    with torch.cuda.device(gpu), torch.random.fork_rng([gpu]):
        found = _runs.run(
            lambda *given: filled_late(subject.protected(op), given), args, module=module
        )
    yield from subject.compare(Run(found, expected.noise), expected)


def stream(subject: Subject) -> Iterator[Trial]:
    yield Trial("inputs filled late on a side stream", partial(on_side_stream, subject))


def _leaves_no_error(subject: Subject) -> Iterator[Difference]:
    gpu = _gpu(subject)
    subject.attempt(device=_destination(subject))
    torch.ones(1, device=gpu).item()  # torch checks for errors after each launch of its own.
    yield from ()


def on_other_gpu(subject: Subject) -> Iterator[Difference]:
    gpu = _gpu(subject)
    if torch.cuda.device_count() < 2:
        raise Skip("only one GPU")
    other = torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count())
    with torch.cuda.device(gpu):
        expected = subject.attempt(device=_destination(subject))
    with torch.cuda.device(other):
        found = subject.evaluate(device=_destination(subject))
        if torch.cuda.current_device() != other.index:
            yield wrong("it changed the current device")
    if not subject.random:
        yield from subject.compare(found, expected)


def device(subject: Subject) -> Iterator[Trial]:
    yield Trial("no CUDA error is left behind", partial(_leaves_no_error, subject))
    yield Trial("tensors on a GPU that is not the current one", partial(on_other_gpu, subject))
